import asyncio
import threading
from functools import partial

import numpy as np
import pytest

from remoteobj import CallTimeout, ChildProxy
from tests.support.envs import ACTION, ID, TIME, echoes
from tests.support.objects import Thing, hang, kill_self, wait_for


def test_each_env_can_have_its_own_coroutine(make_batch):
    async def play(env):
        first = await env.areset()
        for time in range(1, 50):
            step = await env.astep([time])
            assert step.obs[0, [ID, TIME, ACTION]].tolist() == [first.ids[0], time, time]
        return await env.acall("render")

    async def main():
        async with make_batch(echoes()) as batch:
            return await asyncio.gather(*map(play, batch))

    assert asyncio.run(main()) == [[f"env {env}"] for env in range(4)]


@pytest.mark.not_on_ray("Ray has threads of its own")
def test_a_slow_env_stalls_neither_the_loop_nor_other_envs(make_async, tmp_path):
    batch, threads = make_async(echoes()), threading.active_count()

    async def main():
        await batch.areset()
        slow = asyncio.create_task(batch[0].astep([partial(wait_for, tmp_path / "go")]))
        for _ in range(20):
            await batch[3].astep([1])
        assert not slow.done() and threading.active_count() == threads
        (tmp_path / "go").touch()
        return await slow

    assert asyncio.run(main()).obs[0, TIME] == 1


def test_after_a_cancelled_step_the_next_gets_its_own_answer(make_async, tmp_path):
    batch = make_async(echoes())

    async def main():
        await batch.areset()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(batch.astep([partial(wait_for, tmp_path / "go"), 1, 1, 1]), 0.1)
        following = asyncio.create_task(batch.astep([2] * 4))
        await asyncio.sleep(0.05)
        (tmp_path / "go").touch()
        return await following

    assert asyncio.run(main()).obs[:, [TIME, ACTION]].tolist() == [[2, 2]] * 4


@pytest.mark.not_on_ray("Ray takes a message whole")
def test_the_loop_runs_while_a_large_message_is_in_transit(backend):
    async def main():
        async with ChildProxy(Thing, backend=backend()) as proxy:
            future = asyncio.ensure_future(proxy.call("echo", np.ones(10**8, np.uint8)))
            turns = 0
            while not future.done():
                turns += 1
                await asyncio.sleep(0)
            return turns, future.result().sum()

    turns, total = asyncio.run(main())
    assert turns > 1000 and total == 10**8


def test_deadlines_and_restarts_work_while_awaiting(make_async):
    restarting = make_async(echoes(), True, timeout=2, on_crash="restart")
    raising = make_async(echoes(), timeout=2)

    async def main():
        await asyncio.gather(restarting.areset(), raising.areset())
        steps = restarting.astep([kill_self, 0, 0, hang]), raising.astep([hang, 0, 0, 0])
        return await asyncio.gather(*steps, return_exceptions=True)

    step, error = asyncio.run(main())
    assert step.crashed[0] and step.crashed[3] and isinstance(error, CallTimeout)
