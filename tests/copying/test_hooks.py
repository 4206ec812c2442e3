"""`register_at_copy`."""

import asyncio
import contextvars
import ctypes
import fcntl
import gc
import logging
import mmap
import os
import signal
import socket
import sqlite3
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import anyio
import psutil
import pytest

from remoteobj import (
    AsyncBatch,
    CallTimeout,
    ChildProxy,
    LocalProxy,
    SyncBatch,
    WorkerDied,
    register_at_copy,
)
from tests.support.envs import TIME, Echo
from tests.support.objects import Thing, append_line, hang, kill_self, raise_, wait_for
from tests.support.processes import descendants, eventually, is_gone, run_script


class Shell(Echo):
    """`faults` has something more for a hook to do, by the hook's name."""

    def __init__(self, log=None, **faults):
        super().__init__(length=99, log=log)
        self.faults, self.events = faults, []
        self.start()
        register_at_copy(
            before=partial(self.hook, "before", self.stop),
            after_in_source=partial(self.hook, "after_in_source", self.start),
            after_in_copy=partial(self.hook, "after_in_copy", self.start),
        )

    def hook(self, name, action):
        if name == "before":
            self.faults.get(name, int)()
        action()
        self.events.append(name)
        if name != "before":
            self.faults.get(name, int)()

    def start(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.shell = subprocess.Popen(["sh"], **pipes, bufsize=0, start_new_session=True)

    def stop(self):
        self.shell.communicate()

    def parent_of_shell(self):
        self.shell.stdin.write(b"echo $PPID\n")
        return int(self.shell.stdout.readline())

    def close(self):
        if self.log:
            append_line(self.log, " ".join(self.events))


def has_own_shells(batch):
    return batch.call("parent_of_shell") == batch.stats().pids.tolist()


def test_each_running_copy_opens_its_own_once(closing):
    batch = closing(AsyncBatch([Shell] * 2))
    batch.reset()
    before = descendants()
    snapshot = batch[0].snapshot()
    # The fork in the middle, and the source's former shell, may still be exiting.
    assert eventually(lambda: len(descendants()) == len(before) + 1) and has_own_shells(batch)
    assert batch.get("events") == [["before", "after_in_source"], []]
    for _ in range(2):
        shells = batch.get("shell.pid")
        batch.restore(snapshot)
        assert batch.get("events") == [["before", "after_in_copy"]] * 2 and has_own_shells(batch)
        assert eventually(lambda: all(map(is_gone, shells)))  # noqa: B023
    batch.restore(batch.snapshot())
    assert batch.get("events") == [["before", "after_in_copy"] * 2] * 2


def register_numbers(events, failing=None):
    def note(event):
        if event == failing:
            raise KeyError(event)
        events.append(event)

    for n in "123":
        register_at_copy(
            before=partial(note, f"b{n}"),
            after_in_source=partial(note, f"s{n}"),
            after_in_copy=partial(note, f"c{n}"),
        )


def test_the_order_is_that_of_register_at_fork(backend, request):
    with ChildProxy(list, backend=backend()) as source:
        source.apply_sync(register_numbers)
        if request.node.callspec.params["backend"] in ("fresh", "fork"):
            with source.clone() as clone:
                assert clone.call_sync("copy") == ["b3", "b2", "b1", "c1", "c2", "c3"]
            assert source.call_sync("copy") == ["b3", "b2", "b1", "s1", "s2", "s3"]
        else:
            assert source.call_sync("copy") == []


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("failing", "events"),
    [("b2", "b3 s3"), ("s1", "b3 b2 b1 s2 s3"), ("c2", "b3 b2 b1 s1 s2 s3")],
)
def test_an_error_refuses_the_copy_and_the_source_carries_on(failing, events):
    with ChildProxy(list) as source:
        source.apply_sync(register_numbers, failing)
        before = descendants()
        with pytest.raises(KeyError, match=failing) as caught:
            source.clone()
        assert "in note" in str(caught.value.__cause__)
        assert source.call_sync("copy") == events.split() and descendants() == before


def test_the_source_carries_on_after_a_refusal():
    with ChildProxy(Shell) as source:
        source.apply_sync(lambda env: setattr(env, "value", socket.socket()))
        with pytest.raises(RuntimeError, match="socket:"):
            source.clone()
        assert source.call_sync("parent_of_shell") == source.pid


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("fault", "error"),
    [(partial(raise_, KeyError("no")), KeyError), (hang, CallTimeout), (kill_self, WorkerDied)],
)
def test_a_copy_that_fails_to_start_leaves_the_batch_as_it_was(closing, fault, error):
    batch = closing(AsyncBatch([Shell, partial(Shell, after_in_copy=fault)], timeout=2))
    batch.reset()
    snapshot = batch.snapshot()
    batch.step([0, 0])
    before = descendants()
    with pytest.raises(error):
        batch.restore(snapshot)
    assert eventually(lambda: descendants() == before) and has_own_shells(batch)
    assert batch.step([0, 0]).obs[:, TIME].tolist() == [2, 2]


@pytest.mark.parametrize("hook", ["before", "after_in_copy"])
def test_a_cancel_during_a_hook(closing, tmp_path, hook):
    batch = closing(AsyncBatch([partial(Shell, **{hook: partial(wait_for, tmp_path / "go")})]))
    count = len(descendants())

    async def branch():
        with await batch.asnapshot() as snapshot:
            await batch.arestore(snapshot)

    async def main():
        task = asyncio.create_task(branch())
        while not (tmp_path / "go.started").exists():
            await asyncio.sleep(0.005)
        task.cancel()
        await asyncio.wait([task])

    batch.reset()
    asyncio.run(main())
    (tmp_path / "go").touch()
    assert batch.get("events") == [["before", "after_in_source"]] and has_own_shells(batch)
    assert eventually(lambda: len(descendants()) == count)


def test_a_snapshot_that_goes_last_is_closed_as_it_is(tmp_path):
    with AsyncBatch([partial(Shell, tmp_path / "log")]) as batch:
        snapshot = batch.snapshot()
        os.kill(pid := batch.envs[0].pid, signal.SIGKILL)
        assert eventually(lambda: is_gone(pid))
        with pytest.raises(WorkerDied):
            batch.reset()
        snapshot.close()
    assert (tmp_path / "log").read_text() == "before\n"


class Session:
    """Its task group and its token can only be left by the task and context that entered them."""

    def __init__(self):
        self.trace = contextvars.ContextVar("trace")
        register_at_copy(before=self.leave, after_in_source=self.enter, after_in_copy=self.enter)

    async def enter(self):
        self.stack = AsyncExitStack()
        await self.stack.enter_async_context(anyio.create_task_group())
        self.stack.callback(self.trace.reset, self.trace.set(os.getpid()))
        self.stack.enter_context(socket.socket())

    async def leave(self):
        await self.stack.aclose()

    async def reset(self):
        await self.enter()
        return 0

    async def step(self, action):
        await self.leave()
        await self.enter()
        return self.trace.get(), 0, False, {}

    def read(self):
        return self.trace.get()

    close = leave


def test_async_hooks_run_in_the_task_and_context_of_their_object(closing):
    batch = closing(AsyncBatch([Session]))
    batch.reset()
    snapshot = batch.snapshot()
    assert batch.call("read") == [*batch.step([0]).obs] == [batch.envs[0].pid]
    batch.restore(snapshot)
    assert batch.call("read") == [*batch.step([0]).obs] == [batch.envs[0].pid]
    with ChildProxy(Session) as source:
        source.call_sync("reset")
        with source.clone() as clone:
            for each in source, clone:
                assert each.call_sync("read") == each.call_sync("step", 0)[0] == each.pid


def test_what_hooks_log_arrives_once(caplog):
    def build():
        names = "before", "after_in_source", "after_in_copy"
        register_at_copy(**{name: partial(logging.warning, name) for name in names})

    with ChildProxy(build) as source, source.clone():
        assert caplog.messages == ["before", "after_in_source", "after_in_copy"]


def test_hooks_of_a_preloaded_module(tmp_path):
    (tmp_path / "tool.py").write_text(
        "import remoteobj\n"
        "events = []\n"
        "remoteobj.register_at_copy(after_in_copy=lambda: events.append('copied'))\n"
        "with open('imports', 'a') as file: file.write('.')\n"
        "class Tool:\n"
        "    def read(self): return events\n"
        "    def reset(self): return 0\n"
        "    def step(self, action): return 0, 0, False, {}\n"
    )
    source = """
        from remoteobj import AsyncBatch
        from tool import Tool
        with AsyncBatch([Tool] * 3) as batch:
            batch[1:].restore(batch[1:].snapshot())
            print(batch.call("read"))
    """
    assert run_script(tmp_path, source) == "[[], ['copied'], ['copied']]\n"
    assert (tmp_path / "imports").read_text() == ".."  # By the script, and by the supervisor.


def test_elsewhere_it_checks_its_arguments_and_keeps_nothing():
    with pytest.raises(TypeError, match="At least one argument"):
        register_at_copy()
    with pytest.raises(TypeError, match="'after_in_copy' must be callable, not int"):
        register_at_copy(before=print, after_in_copy=0)
    with pytest.raises(TypeError, match="positional"):
        register_at_copy(print)

    def build():
        register_at_copy(before=(env := Echo()).close)
        references.append(weakref.ref(env))
        return env

    references = []
    build(), LocalProxy(build).close(), SyncBatch([build]).close()
    gc.collect()
    assert [each() for each in references] == [None] * 3


def child(stack, folder):
    stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))


def thread(stack, folder):
    (helper := threading.Thread(target=(stop := threading.Event()).wait, name="helper")).start()
    stack.callback(helper.join)
    stack.callback(stop.set)


def executor(stack, folder):
    stack.enter_context(ThreadPoolExecutor(thread_name_prefix="asyncio")).submit(int).result()


def flock(stack, folder):
    file = stack.enter_context(open(folder / str(os.getpid()), "w"))  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_EX)


def transaction(stack, folder):
    stack.callback((db := sqlite3.connect(folder / str(os.getpid()))).close)
    db.execute("begin immediate")


def posix_timer(stack, folder):
    library, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    assert library.timer_create(0, None, ctypes.byref(timer)) == 0
    stack.callback(library.timer_delete, timer)


def native_thread(stack, folder):
    libc, handle, gate = ctypes.CDLL(None), ctypes.c_void_p(), (ctypes.c_long * 8)()
    libc.sem_init(gate, 0, 0)
    libc.pthread_create(ctypes.byref(handle), None, libc.sem_wait, gate)
    libc.pthread_setname_np(handle, b"physics")
    stack.callback(lambda: libc.sem_post(gate) or libc.pthread_join(handle, None))


OBSTACLES = {
    "child processes": child,
    "socket:": lambda stack, _: stack.enter_context(socket.socket()),
    "anonymous shared memory": lambda stack, _: stack.enter_context(mmap.mmap(-1, 9)),
    "helper": thread,
    "asyncio_0": executor,
    "physics": native_thread,
    "exclusive lock on": flock,
    "committing": transaction,
    "timer_create": posix_timer,
}


@pytest.mark.matrix
@pytest.mark.parametrize("finding", OBSTACLES)
def test_it_is_the_remedy_that_refusals_name(tmp_path, finding):
    def begin(stack):
        obstacle(stack, tmp_path)

    def register(stack):
        again = partial(begin, stack)
        register_at_copy(before=stack.close, after_in_source=again, after_in_copy=again)

    obstacle = OBSTACLES[finding]
    with ChildProxy(ExitStack, timeout=10) as source:
        source.apply_sync(begin)
        with pytest.raises(RuntimeError, match=f"{finding}.*register_at_copy"):
            source.clone()
        source.apply_sync(register)
        with source.clone() as clone:
            assert psutil.pid_exists(clone.pid)
            clone.call_sync("close")


def test_a_thread_that_a_hook_started_does_not_keep_its_copy_alive(caplog):
    def build():
        register_at_copy(after_in_copy=lambda: threading.Thread(target=hang).start())
        return Thing()

    with ChildProxy(build) as source:
        (clone := source.clone()).close()
        assert is_gone(clone.pid) and not caplog.messages
