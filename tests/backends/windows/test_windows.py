"""What only Windows does, or does in its own way."""

import asyncio
import errno
import faulthandler
import msvcrt
import multiprocessing
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from remoteobj import (
    AsyncBatch,
    ChildProxy,
    LocalProxy,
    ProcessBackend,
    ProxyPool,
    RayBackend,
    WorkerDied,
    by_name,
    wait,
)
from remoteobj.compat.gymnasium import AsyncVectorEnv
from tests.support.compare import assert_same
from tests.support.docs import README, run_snippets, snippets
from tests.support.envs import cartpole, echoes
from tests.support.families import start_grandchild
from tests.support.objects import Thing, hang
from tests.support.processes import eventually, finish, is_gone, start_script


def test_the_drop_in_steps_real_cartpoles_as_a_plain_loop_does(closing):
    ours = closing(AsyncVectorEnv([cartpole] * 4, workers=2))
    theirs = closing(gymnasium.vector.SyncVectorEnv([cartpole] * 4))
    assert_same(ours.reset(seed=0), theirs.reset(seed=0))
    for actions in np.random.default_rng(0).integers(2, size=(100, 4)):
        assert_same(ours.step(actions), theirs.step(actions))


@pytest.mark.timeout(400)
def test_more_than_64_workers(closing):
    pool = closing(ProxyPool(Thing, 66))
    assert pool.broadcast("echo", 1) == [1] * 66
    slow = [replica.call("sleep", 1000) for replica in list(pool)[:-1]]
    (done,), _ = wait([*slow, pool[-1].call("sleep", 0.2, "last")], count=1)
    assert done.result() == "last" and all(future.cancel() for future in slow)

    async def main():
        return await asyncio.gather(*(replica.call("echo", n) for n, replica in enumerate(pool)))

    assert asyncio.run(main()) == list(range(66))


@pytest.mark.parametrize("make_loop", [asyncio.ProactorEventLoop, asyncio.SelectorEventLoop])
def test_both_event_loops_stay_free(closing, make_loop, tmp_path):
    proxy, large = closing(ChildProxy(Thing)), np.arange(10**6)

    async def main():
        waiting = asyncio.ensure_future(proxy.call("wait_for", tmp_path / "go", large))
        await asyncio.sleep(0.1)
        (tmp_path / "go").touch()
        return await waiting

    with asyncio.Runner(loop_factory=make_loop) as runner:
        assert (runner.run(main()) == large).all()
    assert eventually(lambda: "remoteobj watch" not in [t.name for t in threading.enumerate()])


def test_a_command_outlives_the_thread_that_sent_it(closing):
    proxy, futures = closing(ChildProxy(Thing)), []
    thread = threading.Thread(target=lambda: futures.append(proxy.call("echo", bytes(5 * 10**6))))
    thread.start()
    thread.join()
    assert futures[0].result() == bytes(5 * 10**6)


def test_a_crash_is_named_and_ends_the_descendants():
    with ChildProxy(Thing) as proxy:
        grandchild = proxy.apply_sync(start_grandchild)
        with pytest.raises(WorkerDied, match="0xC0000005.*access violation") as caught:
            proxy.apply_sync(lambda _: faulthandler._read_null())
        assert caught.value.exitcode == 0xC0000005 and eventually(lambda: is_gone(grandchild))


def test_everything_ends_with_a_killed_caller(tmp_path):
    source = """
        from remoteobj import ProxyPool
        from tests.support.families import start_grandchild
        from tests.support.objects import Thing, hang
        pool = ProxyPool(Thing, 2)
        print(pool[0].pid, pool[1].pid, pool[0].apply_sync(start_grandchild), flush=True)
        pool[1].apply_sync(hang)
    """
    with start_script(tmp_path, source) as caller:
        pids = [int(pid) for pid in caller.stdout.readline().split()]
        caller.kill()
        assert len(pids) == 3 and eventually(lambda: all(map(is_gone, pids)))


def test_ctrl_c_ends_a_wait_and_the_batch_goes_on(closing):
    batch = closing(AsyncBatch(echoes(99, 99)))
    batch.reset()
    future = batch.envs[0].apply(hang)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        future.result()
    assert future.cancel() and batch.step([0, 0]).rewards.tolist() == [1, 1]


def test_a_cancel_does_not_cut_the_next_commands_wait_short(closing):
    proxy = closing(ChildProxy(multiprocessing.Pipe))
    for _ in range(12):
        holding_the_gil = proxy.apply(lambda _: sum(range(10**7)))
        waiting = proxy.apply(lambda ends: ends[0].poll(0.1))
        time.sleep(0.03)
        holding_the_gil.cancel()
        assert waiting.result() is False


def test_a_coroutine_is_cancelled_after_the_object_has_run_a_loop_of_its_own(closing):
    proxy = closing(ChildProxy(Thing))
    proxy.apply_sync(lambda _: asyncio.sleep(0))
    proxy.apply_sync(lambda _: asyncio.run(asyncio.sleep(0)))
    future = proxy.apply(lambda _: asyncio.sleep(1000))
    time.sleep(0.5)
    assert future.cancel() and proxy.call("echo", 1).result(60) == 1


def test_a_local_proxy_leaves_ctrl_c_to_the_callers_loop():
    async def items():
        yield 1

    async def main():
        signal.set_wakeup_fd(before := signal.set_wakeup_fd(-1))
        with LocalProxy(lambda: items) as proxy:
            assert list(proxy.stream("__call__")) == [1]
        assert signal.set_wakeup_fd(before) == before != -1

    asyncio.run(main())


def test_a_worker_can_print_without_a_console(tmp_path):
    source = """
        import pathlib, remoteobj
        with remoteobj.ChildProxy(list) as proxy:
            pathlib.Path("out").write_text(str(proxy.apply_sync(print)))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    command = [Path(sys.executable).with_name("pythonw.exe"), "script.py"]
    subprocess.run(command, cwd=tmp_path, creationflags=subprocess.DETACHED_PROCESS, check=True)
    assert (tmp_path / "out").read_text() == "None"


def test_a_worker_shows_no_crash_dialog_and_takes_variables_in_any_case(closing):
    proxy = closing(ChildProxy(Thing, backend=ProcessBackend(environ={"omp_num_threads": "7"})))
    assert proxy.apply_sync(lambda _: os.environ["OMP_NUM_THREADS"]) == "7"
    assert proxy.apply_sync(lambda _: msvcrt.GetErrorMode()) & msvcrt.SEM_NOGPFAULTERRORBOX
    with pytest.raises(WorkerDied, match="exited with code"):
        proxy.apply_sync(lambda _: os._exit(-1))


def test_what_cannot_start_says_why(monkeypatch):
    def run_out_of_files():
        raise OSError(errno.EMFILE, "the factory's own")

    with pytest.raises(OSError, match="the factory's own"):
        ChildProxy(run_out_of_files)
    _, end = multiprocessing.Pipe()
    with pytest.raises(AttributeError, match="Pipe belongs to another process"):
        ChildProxy(lambda: end.send(1))
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(NotImplementedError, match="frozen program"):
        ChildProxy(Thing)
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "win-arm64")
    with pytest.raises(NotImplementedError, match="x86-64 Python, not win-arm64"):
        ChildProxy(Thing)


def test_closed_proxies_hold_no_handles():
    def use():
        with ChildProxy(Thing) as proxy:
            proxy.call_sync("echo")
            handles = [
                proxy._worker.connection.transport.read_fd + 0,
                proxy._worker.connection.transport._peer + 0,
            ]
        return proxy, handles

    _proxy, handles = use()
    for handle in handles:
        with pytest.raises(OSError):
            os.get_handle_inheritable(handle)


def test_a_script_in_a_virtual_environment_needs_no_guard(tmp_path):
    venv = [
        sys.executable,
        "-m",
        "venv",
        "--without-pip",
        "--system-site-packages",
        tmp_path / "é v",
    ]
    subprocess.run(venv, check=True)
    source = """
        import sys, remoteobj
        print("once")
        with remoteobj.ChildProxy(lambda: [sys.prefix]) as proxy:
            print(proxy.live[0] == sys.prefix != sys.base_prefix)
    """
    python = tmp_path / "é v" / "Scripts" / "python.exe"
    assert finish(start_script(tmp_path, source, python=python))[0] == "once\nTrue\n"


def test_what_needs_a_fork_is_refused(closing):
    with pytest.raises(ValueError, match="Windows cannot fork"):
        ProcessBackend(start="fork")
    with pytest.raises(NotImplementedError, match="WSL"):
        RayBackend()
    for copy in closing(ChildProxy(Thing)).clone, closing(AsyncBatch(echoes(9))).snapshot:
        with pytest.raises(RuntimeError, match="outside Linux cannot be forked.*replay"):
            copy()


def test_another_environment(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    backend = ProcessBackend(python=tmp_path / "other")
    with ChildProxy(by_name("importlib:import_module", "sys"), backend=backend) as there:
        assert there.get_sync("prefix") == str(tmp_path / "other")
        with pytest.raises(ModuleNotFoundError):
            there.apply_sync(lambda _: __import__("numpy"))


def test_a_working_folder(tmp_path):
    (tmp_path / "notes").write_text("first")
    with ChildProxy(
        lambda: Path("notes").resolve(), backend=ProcessBackend(workdir=tmp_path)
    ) as notes:
        notes.live.write_text(notes.live.read_text() + " and more")
        path = Path(notes.live.as_posix())
        assert path.read_text() == "first and more"
    assert not path.parent.exists() and (tmp_path / "notes").read_text() == "first"


def test_the_readmes_examples_run_except_for_the_snapshot(tmp_path):
    portable = [block for block in snippets(README) if "snapshot" not in block]
    assert len(portable) == 3
    run_snippets(tmp_path, portable)
