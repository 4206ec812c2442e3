"""Workers that die or hang."""

import ctypes
import os
import signal
import subprocess
import time

import psutil
import pytest

from remoteobj import AsyncBatch, CallTimeout, ChildProxy, ClosedError, RayBackend, WorkerDied
from tests.support.envs import ACTION, echoes
from tests.support.objects import (
    Thing,
    exit_with_7,
    hang,
    hang_holding_the_gil,
    hang_ignoring_signals,
    kill_self,
    segfault,
)
from tests.support.processes import eventually, is_gone

CRASH = (-11, "was killed by SIGSEGV")
if os.name == "nt":
    CRASH = 0xC0000005, "crashed with code 0xC0000005"
HANGS = [hang, hang_ignoring_signals, hang_holding_the_gil]


class CrashesWhenPickled:
    __reduce__ = segfault


@pytest.mark.parametrize(
    ("death", "exitcode", "words"),
    [
        (segfault, *CRASH),
        pytest.param(kill_self, -9, "was killed by SIGKILL", marks=pytest.mark.posix),
        (exit_with_7, 7, "exited with code 7"),
        (lambda _: CrashesWhenPickled(), *CRASH),
    ],
)
def test_a_death_is_reported_and_restart_recovers(backend, death, exitcode, words):
    chosen = backend()
    with ChildProxy(Thing, backend=chosen) as proxy:
        pid = proxy.pid
        assert proxy.call_sync("echo", 1) == 1
        fatal, behind = proxy.apply(death), proxy.call("echo")
        error = fatal.exception()
        assert type(error) is type(behind.exception()) is WorkerDied
        if not isinstance(chosen, RayBackend):  # Ray does not tell how an actor ended.
            assert error.exitcode == exitcode and f"(pid {pid}) {words} during apply" in str(error)
        assert not proxy.alive
        with pytest.raises(WorkerDied, match="restart"):
            proxy.call_sync("echo")
        proxy.restart()
        assert proxy.call_sync("echo", 2) == 2 and proxy.pid != pid


@pytest.mark.not_on_ray("there is no pipe to hold")
@pytest.mark.posix
def test_a_death_is_seen_while_a_grandchild_holds_the_pipes(backend):
    def fork_behind_pythons_back(_):
        if not (pid := ctypes.PyDLL(None).fork()):
            os.setsid()
            time.sleep(100)
            os._exit(0)
        while os.getsid(pid) != pid:
            pass
        return pid

    with ChildProxy(Thing, backend=backend()) as proxy:
        grandchild = psutil.Process(proxy.apply_sync(fork_behind_pythons_back))
        try:
            assert isinstance(proxy.apply(kill_self).exception(timeout=10), WorkerDied)
        finally:
            grandchild.kill()


@pytest.mark.smoke
@pytest.mark.shared_workers
@pytest.mark.contract
def test_other_workers_stay_usable(make_async):
    batch = make_async(echoes())
    batch.reset()
    with pytest.raises(WorkerDied, match=r'during step\(\).*on_crash="restart"') as caught:
        batch.step([1, 1, 1, kill_self])
    assert caught.value.ids in ([3], [2, 3])
    assert batch[:2].step([2, 2]).obs[:, ACTION].tolist() == [2, 2]
    assert batch.last.obs[3, ACTION] == -1
    with pytest.raises(WorkerDied):
        batch.reset()


@pytest.mark.contract
def test_a_death_does_not_wait_for_a_worker_that_hangs(make_async):
    batch = make_async(echoes())
    batch.reset()
    with pytest.raises(WorkerDied):
        batch.step([hang, 1, 1, kill_self])


@pytest.mark.parametrize("stuck", HANGS)
def test_a_command_past_its_timeout_is_killed(backend, stuck):
    with ChildProxy(Thing, timeout=1, backend=backend()) as proxy:
        overdue, behind = proxy.apply(stuck), proxy.call("echo")
        with pytest.raises(CallTimeout, match="within 1 s"):
            overdue.result()
        with pytest.raises(WorkerDied, match="time limit"):
            behind.result()
        assert not proxy.alive and eventually(lambda: is_gone(proxy.pid))


@pytest.mark.parametrize("stuck", HANGS)
def test_close_ends_a_stuck_worker(backend, stuck, monkeypatch):
    for grace in "FINISH_SECONDS", "_INTERRUPT_SECONDS":
        monkeypatch.setattr(f"remoteobj._workers.shutdown.{grace}", 0.3)
    proxy = ChildProxy(Thing, backend=backend())
    future = proxy.apply(stuck)
    with pytest.raises(ClosedError, match="dropped 1 command"):
        proxy.close(timeout=0.3)
    assert isinstance(future.exception(), ClosedError) and eventually(lambda: is_gone(proxy.pid))


def test_only_a_commands_own_time_counts(backend):
    with ChildProxy(Thing, timeout=1.5, backend=backend()) as proxy:
        # One reply is too large to be written until we read it.
        waiting = [proxy.apply(lambda _: bytes(70_000_000)), proxy.call("echo", 1)]
        time.sleep(2)
        queued = [proxy.call("sleep", 0.5, index) for index in range(4)]
        assert [future.result() for future in queued] == [0, 1, 2, 3]
        assert len(waiting[0].result()) == 70_000_000 and waiting[1].result() == 1


def test_a_reply_can_be_collected_after_a_wait_timed_out(backend, tmp_path):
    with ChildProxy(Thing, backend=backend()) as proxy:
        slow = proxy.call("wait_for", tmp_path / "go", "slow")
        for wait in slow.result, slow.exception, proxy.result:
            with pytest.raises(TimeoutError):
                wait(timeout=0.05)
        assert not slow.done()
        (tmp_path / "go").touch()
        assert proxy.call_sync("echo", "next") == "next" and proxy.result() == "slow"


@pytest.mark.posix
def test_workers_carry_on_without_their_supervisor():
    with AsyncBatch(echoes(9, 9), True, timeout=2, on_crash="restart") as batch:
        batch.reset()
        supervisor, stuck = psutil.Process(batch.envs[0].pid).ppid(), batch.envs[1].pid
        os.kill(supervisor, signal.SIGKILL)
        assert eventually(lambda: is_gone(supervisor))
        assert batch.step([1, hang]).crashed.tolist() == [False, True]
        assert batch.step([2, 2]).obs[:, ACTION].tolist() == [2, -1]
        pids = [stuck, *(env.pid for env in batch.envs)]
    assert eventually(lambda: all(map(is_gone, pids)))


@pytest.mark.posix
def test_without_a_supervisor_a_worker_that_took_a_large_message_is_still_killed():
    with ChildProxy(Thing) as proxy:
        assert proxy.apply_sync(lambda _, data: len(data), bytes(20 * 2**20)) == 20 * 2**20
        worker = psutil.Process(proxy.pid)
        os.kill(supervisor := worker.ppid(), signal.SIGKILL)
        assert eventually(lambda: is_gone(supervisor))
        future = proxy.apply(lambda _: time.sleep(30))
        proxy._worker.connection.kill()
        assert eventually(lambda: is_gone(worker.pid))
        assert isinstance(future.exception(), WorkerDied)


@pytest.mark.posix
def test_without_a_supervisor_a_reused_pid_is_left_alone(monkeypatch):
    from remoteobj._backends.posix.transfer_file import Status  # Windows cannot import this.

    with subprocess.Popen(["sleep", "60"], process_group=0) as stranger:
        try:
            with ChildProxy(Thing) as proxy:
                supervisor = psutil.Process(proxy.pid).ppid()
                os.kill(supervisor, signal.SIGKILL)
                assert eventually(lambda: is_gone(supervisor))
                status = "remoteobj._backends.posix.transfer_file.TransferFile.read_status"
                monkeypatch.setattr(status, lambda *_: Status(stranger.pid))
                proxy._worker.connection.kill()
            with pytest.raises(subprocess.TimeoutExpired):
                stranger.wait(0.2)
        finally:
            stranger.kill()
