"""A worker exits as an interpreter does."""

import atexit
import gzip
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from remoteobj import AsyncBatch, CallTimeout, ChildProxy, ProcessBackend
from tests.support import objects
from tests.support.envs import Echo
from tests.support.objects import Thing, hang
from tests.support.processes import eventually, is_gone


def test_threads_and_executors_finish(backend, tmp_path):
    def start_writers(thing):
        threading.Timer(0.3, (tmp_path / "timer").touch).start()
        sys.kept = ThreadPoolExecutor(1)
        sys.kept.submit(time.sleep, 0.3)
        sys.kept.submit((tmp_path / "executor").touch)

    with ChildProxy(Thing, backend=backend()) as proxy:
        proxy.apply_sync(start_writers)
    assert {path.name for path in tmp_path.iterdir()} == {"timer", "executor"}


@pytest.mark.not_on_ray("Ray ends its actors in its own way")
def test_exit_hooks_run_and_files_are_flushed(backend, tmp_path):
    def leave_open(_):
        sys.kept = (tmp_path / "log").open("w")
        sys.kept.write("step, ")
        atexit.register(sys.kept.write, "exit")

    with ChildProxy(Thing, backend=backend()) as proxy:
        proxy.apply_sync(leave_open)
    assert (tmp_path / "log").read_text() == "step, exit"


def test_a_fresh_worker_finalises_its_objects(tmp_path):
    def leave_open(_):
        objects.kept = gzip.open(tmp_path / "log.gz", "wt")  # noqa: SIM115
        objects.kept.write("whole")

    with ChildProxy(Thing) as proxy:
        proxy.apply_sync(leave_open)
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"whole"


def test_a_fork_leaves_the_callers_files_and_exit_hooks_alone(run, tmp_path):
    script = """
        import atexit, tempfile
        log, folder = open("log", "w"), tempfile.TemporaryDirectory()
        log.write("once")
        atexit.register(log.close)
        atexit.register(log.write, ", at exit")
        rewards(Base, backend=ProcessBackend(start="fork"))
        say(os.path.exists(folder.name))
    """
    assert run(script).said and (tmp_path / "log").read_text() == "once, at exit"


class SlowToClose(Echo):
    def __init__(self, seconds, log):
        super().__init__(log=log)
        self.seconds = seconds

    def close(self):
        time.sleep(self.seconds)
        super().close()


@pytest.fixture
def little_grace(monkeypatch):
    for name in "FINISH_SECONDS", "_INTERRUPT_SECONDS":
        monkeypatch.setattr(f"remoteobj._workers.shutdown.{name}", 0.5)


@pytest.mark.matrix
@pytest.mark.not_on_ray("Ray cannot interrupt a command")
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_slow_close_gets_its_time(backend, tmp_path, little_grace, is_busy):
    with (
        pytest.raises(ZeroDivisionError),
        ChildProxy(lambda: SlowToClose(2, tmp_path / "log"), backend=backend()) as proxy,
    ):
        if is_busy:
            proxy.call("wait_for", tmp_path / "never")
            assert eventually((tmp_path / "never.started").exists)
        raise ZeroDivisionError  # So that closing does not wait for the command.
    assert (tmp_path / "log").read_text() == "closed\n"


def test_a_close_past_its_timeout_is_killed(tmp_path):
    env_fns = [lambda s=seconds: SlowToClose(s, tmp_path / "log") for seconds in (0, 1000)]
    with pytest.raises(CallTimeout, match=r"env 1 .* did not close in time and was killed"):
        AsyncBatch(env_fns, backend=ProcessBackend(start="fork")).close(timeout=2)
    assert (tmp_path / "log").read_text() == "closed\n"


def test_a_thread_that_never_ends_is_bounded_by_the_timeout(backend):
    proxy = ChildProxy(Thing, backend=backend())
    proxy.apply_sync(lambda _: threading.Thread(target=hang).start())
    proxy.close(timeout=0.3)
    assert eventually(lambda: is_gone(proxy.pid))


def test_a_bad_timeout_closes_nothing(make_proxy):
    proxy = make_proxy(Thing)
    with pytest.raises(TypeError, match="timeout"):
        proxy.close("soon")
    assert proxy.call_sync("echo", 1) == 1


@pytest.mark.not_on_ray("Ray cannot interrupt a command")
def test_a_command_that_is_stuck_on_a_thread_does_not_hold_up_the_close(
    backend, tmp_path, little_grace, caplog
):
    with (
        pytest.raises(ZeroDivisionError),
        ChildProxy(lambda: Thing(tmp_path / "log"), backend=backend()) as proxy,
    ):
        proxy.apply(lambda _: ThreadPoolExecutor().submit(hang).result())
        raise ZeroDivisionError
    assert (tmp_path / "log").read_text() == "closed\n" and "killed" not in caplog.text
