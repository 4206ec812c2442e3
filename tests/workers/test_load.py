"""Many callers and large messages."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from remoteobj import ChildProxy, ClosedError
from tests.support.envs import ACTION, ID, TIME, echoes
from tests.support.objects import Thing, kill_self
from tests.support.processes import eventually


def test_large_calls_can_all_be_sent_before_any_is_read(backend):
    with ChildProxy(Thing, backend=backend()) as proxy:
        for index in range(200):
            proxy.call(
                "echo", np.full(2**20, index, np.uint8) if index % 2 else bytes([index]) * 2**20
            )
        for index in range(200):
            assert bytes(proxy.result()) == bytes([index]) * 2**20


@pytest.mark.posix
def test_commands_run_while_the_caller_is_elsewhere(backend, tmp_path):
    with ChildProxy(Thing, backend=backend()) as proxy:
        proxy.apply(lambda _, data: (tmp_path / "ran").touch(), bytes(10**7))
        assert eventually((tmp_path / "ran").exists)


def test_threads_and_coroutines_share_a_proxy(make_proxy):
    proxy = make_proxy(Thing)

    def blocking(thread):
        for index in range(100):
            proxy.call("echo", (thread, index, "later"))
            assert proxy.call_sync("echo", (thread, index)) == (thread, index)
            assert proxy.result() == (thread, index, "later")

    async def task(name):
        for index in range(3):
            assert await proxy.call("echo", (name, index)) == (name, index)

    async def tasks(loop):
        await asyncio.gather(*(task((loop, index)) for index in range(300)))

    with ThreadPoolExecutor(10) as pool:
        running = [pool.submit(blocking, thread) for thread in range(8)]
        running += [pool.submit(asyncio.run, tasks(loop)) for loop in range(2)]
        assert [each.result() for each in running] == [None] * 10


@pytest.mark.shared_workers
@pytest.mark.contract
def test_threads_step_separate_envs(make_batch):
    batch = make_batch(echoes(*[1000] * 8))

    def play(env):
        view = batch[env]
        view.reset()
        return [view.step([time]).obs[0, [ID, TIME, ACTION]].tolist() for time in range(1, 100)]

    with ThreadPoolExecutor(8) as pool:
        for env, seen in enumerate(pool.map(play, range(8))):
            assert seen == [[env, time, time] for time in range(1, 100)]


@pytest.mark.contract
def test_threads_that_share_a_lost_worker_restart_it_once(make_async, caplog):
    batch = make_async(echoes(), "same_step", workers=1, on_crash="restart")
    batch.reset()

    def play(env):
        crashes = batch[env].step([0 if env else kill_self]).crashed.sum()
        while not crashes:
            crashes += batch[env].step([0]).crashed.sum()
        return crashes + batch[env].step([0]).crashed.sum()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(play, range(4))) == [1] * 4
    assert caplog.text.count("restarting") == 1


def test_close_from_another_thread_releases_a_waiter(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("remoteobj._workers.shutdown.FINISH_SECONDS", 0.1)
    proxy = ChildProxy(Thing, backend=backend())
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(proxy.call_sync, "wait_for", tmp_path / "never")
        assert eventually((tmp_path / "never.started").exists)
        proxy.close()
        assert isinstance(waiter.exception(), ClosedError)


@pytest.mark.soak
@pytest.mark.timeout(300)
def test_a_result_larger_than_2_gib(make_proxy):
    def huge(_):
        array = np.zeros(2**31 + 5, np.uint8)
        array[[0, 2**31, -1]] = 1, 2, 3
        return array

    array = make_proxy(Thing).apply_sync(huge)
    assert array.size == 2**31 + 5 and array[[0, 2**31, -1]].tolist() == [1, 2, 3]
    assert np.count_nonzero(array) == 3
