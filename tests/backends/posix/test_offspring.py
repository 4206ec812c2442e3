"""The forks, child processes and shared memory that a worker's object makes."""

import multiprocessing
import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, WorkerDied
from remoteobj._backends.posix import control
from tests.support.processes import eventually, finish, is_gone, start_script

LOCAL = pytest.mark.not_on_ray("Ray ends its actors in its own way")


class Forker:
    def __init__(self, log):
        self.log = log

    def note(self, text):
        with open(self.log, "a") as file:
            file.write(text)

    def fork(self, ending):
        pid = os.fork()
        if pid == 0:
            unflushed = open(self.log, "a")  # noqa: SIM115
            unflushed.write("child ")
            return ending()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    async def fork_in_coroutine(self, ending):
        return self.fork(ending)

    def reset(self, seed=None, options=None):
        return np.zeros(2), {}

    def step(self, action):
        self.note("step ")
        if action and os.fork() == 0:
            while not os.path.exists(f"{self.log}.go"):
                time.sleep(0.01)
            return np.full(2, -1.0), 0.0, False, False, {}
        return np.ones(2), 0.0, False, False, {}

    def close(self):
        self.note("closed")


@LOCAL
@pytest.mark.parametrize("method", ["fork", "fork_in_coroutine"])
def test_a_fork_that_leaves_the_users_code_ends_quietly(backend, tmp_path, capfd, method):
    endings = [lambda: None, lambda: 5, lambda: 1 / 0, sys.exit, lambda: sys.exit(3)]
    with ChildProxy(partial(Forker, tmp_path / "log"), backend=backend()) as proxy:
        assert [proxy.call_sync(method, ending) for ending in endings] == [0, 0, 1, 0, 3]
    assert (tmp_path / "log").read_text() == "child " * 5 + "closed"
    assert capfd.readouterr().err == ""


def test_a_fork_steps_no_other_env_and_writes_no_observation(tmp_path):
    log = tmp_path / "log"
    with AsyncBatch([partial(Forker, log)] * 2, workers=1, copy=False) as batch:
        batch.reset()
        batch.step([0, 0])
        step = batch.step([1, 0])
        (tmp_path / "log.go").touch()
        assert batch[:1].apply(lambda _: os.wait()[1]) == [0]
        assert step.obs.tolist() == [[1, 1], [1, 1]]
    assert log.read_text() == "step " * 4 + "closed" * 2


def save_later(_, path):
    def save():
        time.sleep(1.5)
        path.touch()

    context = multiprocessing.get_context("fork")
    sys.kept = context.Manager()  # This child is no daemon either, but an exit hook stops it.
    context.Process(target=save).start()


@LOCAL
def test_closing_waits_for_a_child_that_is_no_daemon(backend, tmp_path, caplog):
    with ChildProxy(dict, backend=backend()) as proxy:
        proxy.apply_sync(save_later, tmp_path / "saved")
    assert (tmp_path / "saved").exists()
    assert caplog.text == ""


def test_closing_a_clone_waits_for_its_child(tmp_path, caplog):
    with ChildProxy(dict, backend=ProcessBackend(start="fork")) as proxy, proxy.clone() as clone:
        clone.apply_sync(save_later, tmp_path / "saved")
    assert (tmp_path / "saved").exists()
    assert caplog.text == ""


def test_an_interrupted_worker_does_not_wait_long_for_its_child():
    def start_child(_):
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000]).start()

    with ChildProxy(dict, backend=ProcessBackend(start="fork")) as proxy:
        proxy.apply_sync(start_child)
        os.kill(proxy.pid, control.SIGNALS[control.Action.INTERRUPT])
        assert eventually(lambda: is_gone(proxy.pid))
        with pytest.raises(WorkerDied):
            proxy.call_sync("copy")


BLOCKS = """
    import os, sys
    from remoteobj import ChildProxy, ProcessBackend

    def make(_):
        from multiprocessing import resource_tracker
        from multiprocessing.shared_memory import SharedMemory
        left, untracked = SharedMemory(create=True, size=8), SharedMemory(create=True, size=8)
        resource_tracker.unregister(untracked._name, "shared_memory")
        return left.name, untracked.name

    def make_in_nested_worker(_):
        with ChildProxy(list) as inner:
            return inner.apply_sync(make)

    proxy = ChildProxy(list, backend=ProcessBackend(start={start!r}))
    names = proxy.apply_sync({maker})
    print(*names, flush=True)
    {ending}
    assert os.path.exists("/dev/shm/" + names[0])
"""


@pytest.mark.parametrize(
    ("start", "maker", "ending"),
    [
        ("fresh", "make", "proxy.restart(); proxy.close()"),
        ("fork", "make", "pass"),
        ("fresh", "make", "os._exit(0)"),
        ("fork", "make_in_nested_worker", "proxy.close()"),
    ],
)
def test_shared_memory_that_a_worker_made_lasts_until_the_program_exits(
    tmp_path, start, maker, ending
):
    script = BLOCKS.format(start=start, maker=maker, ending=ending)
    output, _ = finish(start_script(tmp_path, script))
    left, untracked = (Path("/dev/shm", name) for name in output.split())
    assert eventually(lambda: not left.exists())
    untracked.unlink()  # Which raises if it was removed.
