"""Callbacks and other values that stay in the caller."""

import asyncio
import copy
import gc
import inspect
import io
import os
import signal
import subprocess
import sys
import threading
import time
import typing
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from remoteobj import (
    AsyncBatch,
    CallCancelled,
    CallTimeout,
    ChildProxy,
    ClosedError,
    LocalProxy,
    ProxyPool,
    SerializationError,
    WorkerDied,
    lend,
    wait,
)
from tests.support.envs import echoes
from tests.support.objects import SIGKILL, Thing, raise_
from tests.support.processes import ROOT, eventually, is_gone


class Tree(Thing):
    def visit(self, callback, count=3):
        return [callback(number) for number in range(count)]

    async def avisit(self, callback):
        return await callback(1)

    def keep(self, value):
        self.kept = value


@pytest.fixture
def tree():
    with ChildProxy(Tree, timeout=30) as proxy:
        yield proxy


def test_values_at_any_depth_are_the_callers_own(closing):
    def use(_, options):
        state = options["hooks"][0].state
        state.names.append("a")
        state.counts["a"] += 1
        state.best = len(state.names)
        return [*state.names], "a" in state.counts, state.size(np.zeros(50_000)).sum()

    for proxy in closing(ChildProxy(Tree)), closing(LocalProxy(Tree)):
        state = SimpleNamespace(names=[], counts={"a": 1}, size=lambda array: array + 1)
        options = {"hooks": [SimpleNamespace(state=lend(state))]}
        assert proxy.apply_sync(use, options) == (["a"], True, 50_000)
        assert (state.names, state.counts, state.best) == (["a"], {"a": 2}, 1)


@pytest.mark.smoke
def test_errors_travel_both_ways(tree):
    def catch(_, callback):
        try:
            callback()
        except KeyError as error:
            return "in the caller" in str(error.__cause__)

    assert tree.apply_sync(catch, lend(lambda: raise_(KeyError())))
    with pytest.raises(ZeroDivisionError):
        tree.call_sync("visit", lend(lambda number: 1 / number))
    with pytest.raises(SerializationError, match="arguments of a callback"):
        tree.apply_sync(lambda _, callback: callback(threading.Lock()), lend(print))


def test_the_loan_ends_with_its_command_and_nothing_leaks(tree):
    value = Thing()
    reference, future = weakref.ref(value), tree.call("keep", lend(value))
    del value
    future.result()
    gc.collect()
    assert reference() is None
    with pytest.raises(ClosedError, match="lent only for one command"):
        tree.call_sync("kept.echo")
    with pytest.raises(SerializationError, match="outlast their command"):
        ChildProxy(partial(Tree, lend(print)))


def test_a_callback_that_uses_its_proxy_is_refused(tree, closing):
    pool, other = closing(ProxyPool(Tree, 2)), closing(ChildProxy(Tree))
    for proxy in tree, pool:
        with pytest.raises(RuntimeError, match="callback cannot use"):
            proxy.call("visit", lend(partial(proxy.call, "echo"))).result()
    first = tree.call("visit", lend(lambda _: behind.result()))
    behind = tree.call("echo", 1)
    assert type(first.exception()) is RuntimeError and behind.result() == 1
    assert tree.call_sync("visit", lend(partial(other.call_sync, "echo"))) == [0, 1, 2]


def test_each_thread_runs_its_own_callbacks_with_no_helper(tree):
    def work(_):
        threads = tree.call_sync("visit", lend(lambda _: threading.get_ident()), 20)
        return set(threads) == {threading.get_ident()}

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(24)))
    before = threading.active_count()
    assert tree.call_sync("visit", lend(lambda _: threading.active_count())) == [before] * 3


def test_the_workers_threads_may_call_back(tree):
    def spread(_, callback):
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(callback, range(100)))

    assert tree.apply_sync(spread, lend(abs)) == list(range(100))


def test_each_task_runs_its_own_callbacks(tree):
    async def name(_):
        await asyncio.sleep(0)
        return asyncio.current_task().get_name()

    async def work():
        own = asyncio.current_task().get_name()
        assert await tree.call("visit", lend(name)) == [own] * 3
        assert await tree.call("avisit", lend(name)) == own

    async def main():
        await asyncio.gather(*(work() for _ in range(5)))

    asyncio.run(main())
    assert len(tree.call_sync("visit", lend(name))) == 3


def test_a_future_that_nobody_waits_for_holds_up_nothing(tree):
    seen = []
    first = tree.call("visit", lend(seen.append))
    assert tree.call_sync("echo", 1) == 1 and seen == [0, 1, 2] and first.done()
    with ThreadPoolExecutor() as threads:
        threads.submit(tree.call, "visit", lend(seen.append), 1).result()
    assert tree.call_sync("echo", 2) == 2
    assert eventually(tree.call("visit", lend(seen.append)).done)
    assert not wait([tree.call("visit", lend(seen.append))])[1] and len(seen) == 10


def test_time_in_the_caller_does_not_count_but_the_workers_adds_up():
    def endless(_, callback):
        while True:
            time.sleep(0.01)
            callback(1)

    with ChildProxy(Tree, timeout=1, soft_timeout=0.5) as proxy:
        future = proxy.call("visit", lend(lambda number: time.sleep(0.6)), 2)
        time.sleep(1.1)
        assert future.result() == [None] * 2
        with pytest.raises(CallTimeout, match="interrupted"):
            proxy.apply_sync(endless, lend(abs))
        with pytest.raises(CallTimeout, match="killed"):
            proxy.with_options(soft_timeout=None).apply_sync(endless, lend(abs))


def test_ctrl_c_in_a_callback_interrupts_the_command(tree, caplog):
    with pytest.raises(KeyboardInterrupt):
        tree.call_sync("visit", lend(lambda _: signal.default_int_handler(2, None)), 10**9)
    assert tree.call_sync("visit", lend(abs)) == [0, 1, 2]
    tree.close()
    assert not caplog.records


def test_a_cancel_in_the_middle_of_a_callback(tree):
    future = tree.call("visit", lend(lambda _: future.cancel()), 10**9)
    assert type(future.exception()) is CallCancelled

    async def main():
        entered = asyncio.Event()

        async def stall(_):
            entered.set()
            await asyncio.sleep(1000)

        task = asyncio.ensure_future(tree.call("visit", lend(stall)))
        await entered.wait()
        behind = tree.call("visit", lend(abs))
        task.cancel()
        return await behind

    assert asyncio.run(main()) == [0, 1, 2]


def test_a_crash_or_a_close_in_the_middle_of_a_callback():
    def kill(_):
        os.kill(pid, SIGKILL)
        assert eventually(lambda: is_gone(pid))

    with ChildProxy(Tree, on_crash="restart") as proxy:
        pid = proxy.pid
        with pytest.raises(WorkerDied, match="during visit"):
            proxy.call_sync("visit", lend(kill))
        with pytest.raises(ClosedError):
            proxy.call_sync("visit", lend(lambda _: proxy.close()))


def test_files_work_with_the_libraries_that_take_them(tree, tmp_path):
    def pack(_, archive, array, text):
        with zipfile.ZipFile(archive, "w") as zipped:
            zipped.writestr("a", "b" * 100_000)
        np.save(array, np.arange(3))
        print("line", file=text)
        text.seek(0)
        return list(text), isinstance(text, io.TextIOBase)

    archive, text = io.BytesIO(), io.StringIO()
    with open(tmp_path / "array.npy", "wb") as array:
        assert tree.apply_sync(pack, *map(lend, (archive, array, text))) == (["line\n"], True)
        assert not array.closed
    assert np.load(tmp_path / "array.npy").tolist() == [0, 1, 2]
    assert zipfile.ZipFile(archive).read("a") == b"b" * 100_000


def test_batches_and_pools_lend_too(make_batch, closing):
    batch, seen = make_batch(echoes(9, 9, 9)), []
    batch.apply(lambda env, note: note(env.id), lend(seen.append))
    batch.envs[2].apply_sync(lambda env, note: note(env.id), lend(seen.append))
    assert sorted(seen) == [0, 1, 2, 2]
    pool = closing(ProxyPool(Tree, 2))
    assert pool.broadcast("visit", lend(abs)) == [[0, 1, 2]] * 2
    assert list(pool.map("visit", [lend(abs)] * 9)) == [[0, 1, 2]] * 9
    pool[0].restart()


def test_an_action_cannot_be_lent():
    with AsyncBatch(echoes(9)) as batch:
        batch.reset()
        with pytest.raises(SerializationError, match="an action"):
            batch.step([lend(print)])


@pytest.mark.posix
@pytest.mark.parametrize("use", ["proxy.call_sync('step', 0)", "batch.step([0]).obs"])
@pytest.mark.matrix
def test_a_breakpoint_opens_pdb_on_the_callers_terminal(tmp_path, use):
    import pty

    (tmp_path / "play.py").write_text(
        "import remoteobj\n"
        "class Game:\n"
        "    def reset(self): return 0\n"
        "    def step(self, action):\n"
        "        score = 41\n"
        "        breakpoint()\n"
        "        return score, 0, False, {}\n"
        "proxy = remoteobj.ChildProxy(Game, timeout=1)\n"
        "batch = remoteobj.AsyncBatch([Game], timeout=1)\n"
        f"batch.reset(), print('result', {use}[0])"
    )
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    command, environ = (
        [sys.executable, tmp_path / "play.py"],
        os.environ | {"PYTHONPATH": str(ROOT)},
    )
    with (
        open(ours, "r+b", buffering=0) as terminal,
        subprocess.Popen(command, env=environ, **streams) as script,
    ):
        os.close(theirs)

        def read_until(text):
            shown = b""
            while text not in shown:
                shown += terminal.read(4096)
            return shown

        try:
            assert b"play.py(" in read_until(b"(Pdb) ")
            time.sleep(1.3)
            terminal.write(b"score + 1\n")
            assert b"42" in read_until(b"(Pdb) ")
            terminal.write(b"score = 7\ncontinue\n")
            read_until(b"result 7")
            assert script.wait() == 0
        finally:
            script.kill()


def test_a_stand_in_compares_and_copies_as_its_value(tree):
    def use(_, settings):
        copy.deepcopy(settings)["tags"].append("mine")
        return settings["tags"] == ["a"], settings != {}

    assert tree.apply_sync(use, lend(settings := {"tags": ["a"]})) == (True, True)
    assert settings == {"tags": ["a"]}


def test_a_cancel_ends_a_callback_only_of_the_tasks_own_command(tree):
    async def slow(number):
        await asyncio.sleep(0.3)
        return number

    async def main():
        others = tree.call("visit", lend(slow), 1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tree.call("echo"), 0.1)
        assert await others == [0]
        own = tree.call("visit", lend(lambda _: task.cancel() and asyncio.sleep(9)))
        await asyncio.wait([task := asyncio.ensure_future(own)])
        assert type(own.exception()) is CallCancelled and await tree.call("echo", 1) == 1

    asyncio.run(main())


def test_items_of_a_lent_value_are_let_go_when_the_worker_drops_them(tree):
    alive, counts = weakref.WeakSet(), []

    class Dataset:
        def __getitem__(self, index):
            counts.append(len(alive))
            alive.add(sample := Thing())
            return sample

    def epoch(_, dataset):
        first = dataset[0]
        return sum(dataset[index].add(1) for index in range(100)) + first.add(1)

    assert tree.apply_sync(epoch, lend(Dataset())) == 101
    assert max(counts) <= 3


def test_a_library_can_inspect_a_lent_function(tree):
    def watch(result: int, *, verbose=False):
        """Watch a result."""

    def inspect_it(_, function):
        hints = typing.get_type_hints(function)
        return str(inspect.signature(function)), function.__name__, function.__doc__, hints

    assert tree.apply_sync(inspect_it, lend(watch)) == inspect_it(None, watch)


def test_a_library_can_tell_whether_a_lent_function_is_async(tree):
    async def double(number):
        return 2 * number

    class Doubler:
        async def __call__(self, number):
            return 2 * number

    def call_either_way(_, function):
        if inspect.iscoroutinefunction(function):
            return "async", asyncio.run(function(2))
        return "plain", function(2)

    for function in double, partial(double), Doubler(), Doubler().__call__:
        assert tree.apply_sync(call_either_way, lend(function)) == ("async", 4)
    assert tree.apply_sync(call_either_way, lend(abs)) == ("plain", 2)
