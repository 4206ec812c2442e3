"""Signals that a scheduler sends to a whole job, and those that a worker's libraries take."""

import json
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest

from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, WorkerDied
from tests.support.docs import snippets
from tests.support.envs import Echo
from tests.support.objects import Thing
from tests.support.processes import ROOT, descendants, eventually, finish, is_gone, start_script

WARNINGS = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


@pytest.fixture
def handlers():
    previous = {number: signal.signal(number, lambda *_: None) for number in WARNINGS}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


def warn(pids):
    for pid in pids:
        for number in WARNINGS:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


@pytest.mark.not_on_ray("Ray's processes are not part of the caller's job")
def test_workers_outlast_handled_signals_from_their_first_moment(backend, handlers):
    earlier = descendants()
    done = threading.Event()

    def keep_warning():
        while not done.wait(0.002):
            warn(descendants() - earlier)

    thread = threading.Thread(target=keep_warning)
    thread.start()
    try:
        with ChildProxy(Thing, backend=backend()) as proxy:
            assert proxy.call_sync("echo", 1) == 1
            proxy.restart()
            proxy.apply_sync(lambda _: time.sleep(0.1))
            assert proxy.call_sync("echo", 2) == 2
    finally:
        done.set()
        thread.join()


def test_copies_and_nested_workers_outlast_handled_signals(handlers):
    earlier = descendants()
    with AsyncBatch([Echo] * 2) as batch, ChildProxy(lambda: [ChildProxy(list)]) as outer:
        batch.reset()
        snapshot = batch.snapshot()
        batch.restore(snapshot)
        warn(descendants() - earlier)
        batch.restore(snapshot)
        assert not batch.step([0, 0]).crashed.any()
        assert outer.apply_sync(lambda held: held[0].call_sync("copy")) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_signal_that_the_caller_does_not_handle_ends_a_worker(number):
    with ChildProxy(Thing, backend=ProcessBackend(start="fork")) as proxy:
        os.kill(proxy.pid, number)
        with pytest.raises(WorkerDied, match=number.name):
            proxy.call_sync("echo", 1)


@pytest.mark.not_on_ray("Ray's processes are not part of the caller's job")
def test_what_a_worker_starts_can_still_be_terminated(backend, handlers):
    def start_and_terminate(_):
        program = subprocess.Popen(["sleep", "60"])
        program.terminate()
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        fork.start()
        fork.terminate()
        fork.join(10)
        return program.wait(10), fork.exitcode

    with ChildProxy(Thing, backend=backend()) as proxy:
        assert proxy.apply_sync(start_and_terminate) == (-signal.SIGTERM, -signal.SIGTERM)


def test_workers_that_outlast_a_signal_end_with_the_caller(tmp_path):
    script = """
        import signal, time
        from remoteobj import ChildProxy
        signal.signal(signal.SIGTERM, lambda *_: None)
        proxy = ChildProxy(list)
        print("ready", flush=True)
        time.sleep(60)
    """
    with start_script(tmp_path, script) as caller:
        caller.stdout.readline()
        job = descendants(caller.pid)
        for pid in job:
            psutil.Process(pid).terminate()
        caller.kill()
    assert len(job) == 2
    assert eventually(lambda: all(map(is_gone, job)))


def test_the_manuals_recipe_saves_when_the_whole_job_is_warned(tmp_path):
    (recipe,) = [each for each in snippets(ROOT / "docs" / "workers.md") if "SIGTERM" in each]
    caller = start_script(tmp_path, recipe.replace("STEPS = 1000", "STEPS = 10**9"))
    assert eventually(lambda: len(descendants(caller.pid)) == 3, 30)
    job = descendants(caller.pid)
    for pid in *job, caller.pid:
        os.kill(pid, signal.SIGTERM)
    assert finish(caller) == ("", "")
    assert len(json.loads((tmp_path / "checkpoint.json").read_text())["gravity"]) == 2
    assert all(map(is_gone, job))


def test_a_busy_object_is_closed_although_a_library_has_taken_sigusr2(tmp_path):
    script = """
        import signal, time
        from remoteobj import ChildProxy

        class Engine:
            def __init__(self):
                signal.signal(signal.SIGUSR2, lambda *_: None)  # As a JVM does.
            def work(self):
                print("busy", flush=True)
                time.sleep(60)
            def close(self):
                print("closed")

        with ChildProxy(Engine) as engine:
            engine.call_sync("work")
    """
    with start_script(tmp_path, script) as caller:
        assert caller.stdout.readline() == "busy\n"
        caller.kill()
        assert caller.stdout.read() == "closed\n"
