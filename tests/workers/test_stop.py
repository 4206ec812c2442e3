"""Nothing outlives its proxy or its caller."""

import contextlib
import copy
import gc
import os
import pickle
import signal
import subprocess
import threading

import numpy as np
import psutil
import pytest

from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, RemoteObjError, WorkerDied
from tests.support.envs import Echo, echoes
from tests.support.families import start_children
from tests.support.objects import Thing, hang, kill_self
from tests.support.processes import (
    descendants,
    eventually,
    is_gone,
    run_script,
    shared_maps,
    start_script,
)


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.posix
def test_what_an_object_starts_ends_with_it(backend, crash):
    with ChildProxy(Thing, backend=backend()) as proxy:
        # Closing would wait for a child that is no daemon.
        pids = proxy.apply_sync(start_children, daemon=not crash)
        assert len(pids) == 4
        if crash:
            assert isinstance(proxy.apply(kill_self).exception(), WorkerDied)
        else:
            proxy.close()
        assert eventually(lambda: all(map(is_gone, pids)))


@pytest.mark.posix
def test_a_daemon_ends_with_its_own_worker_and_no_other():
    def start_daemon(_):
        command = ["sh", "-c", "sleep 1000 >/dev/null & echo $!"]
        return int(subprocess.check_output(command, start_new_session=True))

    with AsyncBatch(echoes(9, 9)) as batch:
        first, second = batch.apply(start_daemon)
        with pytest.raises(WorkerDied):
            batch[0].apply(kill_self)
        assert is_gone(first) and not is_gone(second)
    assert is_gone(second)


def test_a_nested_proxy_closes_its_object(tmp_path):
    with ChildProxy(lambda: [ChildProxy(lambda: Thing(tmp_path / "log"))]):
        pass
    assert (tmp_path / "log").read_text() == "closed\n"


@pytest.mark.matrix
@pytest.mark.parametrize("start", ["fresh", "fork", "portable"])
@pytest.mark.posix
def test_everything_ends_when_the_caller_is_killed(tmp_path, start):
    source = f"""
        import ctypes, os, time, remoteobj
        from tests.support.families import start_children
        from tests.support import objects
        from tests.support.envs import echoes

        backend = remoteobj.ProcessBackend(start="{start.replace("portable", "fresh")}")
        batch = remoteobj.AsyncBatch(echoes(log="log"), backend=backend)
        batch.envs[1].apply_sync(start_children)
        batch.envs[2].apply(objects.hang)
        batch.envs[3].apply(objects.hang_holding_the_gil)
        # This fork keeps every descriptor open.
        if not (fork := ctypes.PyDLL(None).fork()):
            objects.hang()
        print(fork, flush=True)
        objects.hang()
    """
    environ = {"_REMOTEOBJ_PORTABLE": "1"} if start == "portable" else {}
    with start_script(tmp_path, source, env=environ) as script:
        fork = int(script.stdout.readline())
        pids = descendants(script.pid) - {fork}
        script.kill()
        try:
            assert len(pids) == 9 and eventually(lambda: all(map(is_gone, pids)))
        finally:
            os.kill(fork, signal.SIGKILL)
        assert script.stderr.read() == ""
    assert (tmp_path / "log").read_text().count("closed") >= 3


@pytest.mark.matrix
@pytest.mark.parametrize(
    "ending", ["", "del batch, future", "future.cancel(); batch.close(); batch.close()"]
)
def test_each_env_is_closed_once_and_quietly(tmp_path, ending):
    source = f"""
        import remoteobj
        from tests.support.envs import echoes
        batch = remoteobj.AsyncBatch(echoes(log="log"), workers=2)
        batch.reset()
        batch.send([0] * 4)
        future = batch.envs[0].call("sleep", 1000)
        {ending}
        {ending and 'assert open("log").close() is None'}
    """
    assert run_script(tmp_path, source) == ""
    assert (tmp_path / "log").read_text() == "closed\n" * 4


def test_dropping_the_last_reference_closes(backend, tmp_path):
    future = ChildProxy(lambda: Thing(tmp_path / "log"), backend=backend()).call("echo", 1)
    assert future.result() == 1 and not (tmp_path / "log").exists()
    del future
    assert (tmp_path / "log").read_text() == "closed\n"


@pytest.mark.shared_workers
@pytest.mark.contract
def test_close_after_a_crash_closes_the_living(make_async, tmp_path, caplog):
    batch = make_async(echoes(log=tmp_path / "log"))
    with pytest.raises(WorkerDied) as caught:
        batch[0].apply(kill_self)
    batch.close()
    assert (tmp_path / "log").read_text() == "closed\n" * (4 - len(caught.value.ids))
    assert not caplog.records


@pytest.mark.matrix
@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("start", "count"),
    [("fork", 10), ("fresh", 3), pytest.param("fork", 200, marks=pytest.mark.soak)],
)
@pytest.mark.posix
def test_closed_batches_hold_nothing(start, count):
    def held():
        # Other tests make semaphores and `SharedMemory` there at the same time.
        named = {name for name in os.listdir("/dev/shm") if not name.startswith(("sem.", "psm_"))}
        return psutil.Process().num_fds(), descendants(), shared_maps(), named

    gc.collect()  # Of what earlier tests have dropped.
    before, kept = held(), []
    for _ in range(count):
        with AsyncBatch([Echo] * 2, backend=ProcessBackend(start=start)) as batch:
            kept += (
                batch,
                batch.reset(),
                batch.step([0, 0]),
                batch.envs[0].call("echo", np.ones(10**4)),
            )
    assert held() == before


def test_proxies_refuse_to_be_pickled_or_copied(make_proxy, make_batch):
    proxy, batch = make_proxy(Thing), make_batch(echoes(9))
    for thing in proxy, proxy.call("echo"), batch, batch[0], batch.envs[0]:
        for duplicate in pickle.dumps, copy.copy, copy.deepcopy:
            with pytest.raises(TypeError, match="cannot be pickled or copied"):
                duplicate(thing)


@pytest.mark.posix
def test_a_fork_of_the_caller_can_neither_use_nor_close_the_workers(tmp_path):
    source = """
        import os, sys, remoteobj
        from tests.support.envs import echoes
        from tests.support.objects import Thing
        proxy = remoteobj.ChildProxy(lambda: Thing("log"))
        future = proxy.call("sleep", 0.1, "parent's")
        batch = remoteobj.SyncBatch(echoes(log="other log"))
        if not os.fork():
            for use in future.result, lambda: proxy.call("echo"), lambda: batch.last:
                try:
                    use()
                except remoteobj.ClosedError as error:
                    print("fork of it" in str(error))
            proxy.close()
            with remoteobj.ChildProxy(Thing) as own:
                print(own.call_sync("echo", "own"))
            sys.exit()
        os.wait()
        print(future.result(), proxy.alive, os.path.exists("log"))
    """
    assert run_script(tmp_path, source) == "True\nTrue\nTrue\nown\nparent's True False\n"


@pytest.mark.posix
def test_a_caller_with_unusual_signal_settings(tmp_path):
    source = """
        import signal, socket, remoteobj
        from tests.support.objects import Thing, kill_self
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        socket.setdefaulttimeout(0.001)
        with remoteobj.ChildProxy(Thing) as proxy:
            fatal = proxy.apply(kill_self)
            while proxy.call("echo", bytes(1000)) and not fatal.done():
                pass
            print(fatal.exception().exitcode)
    """
    with start_script(tmp_path, source) as script:
        assert script.communicate()[0] == "-9\n"


def test_errors_do_not_keep_a_batch_alive(tmp_path):
    def use():
        batch = AsyncBatch(echoes(9, 9, 9, log=tmp_path / "log"), timeout=2)
        batch.envs[2].call("echo", threading.Lock())
        for env, fault in enumerate([kill_self, hang]):
            with contextlib.suppress(RemoteObjError):
                batch[env].apply(fault)

    use()
    gc.collect()
    assert (tmp_path / "log").read_text() == "closed\n"


def test_a_steps_error_does_not_keep_a_batch_alive(tmp_path):
    def use():
        batch = AsyncBatch(echoes(9, 9, log=tmp_path / "log"), use_caller=True)
        batch.reset()
        with contextlib.suppress(ZeroDivisionError):
            batch.step([lambda: 1 / 0] * 2)

    use()
    gc.collect()
    assert (tmp_path / "log").read_text() == "closed\n" * 2


def test_exit_does_not_wait_for_a_daemon_thread_in_a_local_command(tmp_path):
    source = """
        import threading, time, remoteobj
        started = threading.Event()
        proxy = remoteobj.LocalProxy(object)
        stuck = lambda _: (started.set(), time.sleep(1000))
        threading.Thread(target=proxy.apply, args=[stuck], daemon=True).start()
        print(started.wait())
    """
    assert run_script(tmp_path, source) == "True\n"
