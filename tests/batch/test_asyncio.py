import asyncio
import threading
from functools import partial

import numpy as np
import pytest

from remoteobj import AsyncBatch, CallTimeout, ChildProxy
from tests.support.envs import ACTION, ID, TIME, echoes
from tests.support.objects import Thing, hang, kill_self, wait_for


@pytest.mark.smoke
@pytest.mark.shared_workers
@pytest.mark.contract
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
@pytest.mark.posix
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


@pytest.mark.contract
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


@pytest.mark.contract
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


@pytest.mark.contract
def test_deadlines_and_restarts_work_while_awaiting(make_async):
    restarting = make_async(echoes(), True, timeout=2, on_crash="restart")
    raising = make_async(echoes(), timeout=2)

    async def main():
        await asyncio.gather(restarting.areset(), raising.areset())
        steps = restarting.astep([kill_self, 0, 0, hang]), raising.astep([hang, 0, 0, 0])
        return await asyncio.gather(*steps, return_exceptions=True)

    step, error = asyncio.run(main())
    assert step.crashed[0] and step.crashed[3] and isinstance(error, CallTimeout)


@pytest.mark.shared_workers
def test_a_waiting_step_keeps_its_rows_while_another_task_moves_an_env_on(make_async, tmp_path):
    batch = make_async(echoes())

    async def main():
        await batch.areset()
        whole = asyncio.create_task(batch.astep([1, 1, 1, partial(wait_for, tmp_path / "go")]))
        await asyncio.sleep(0)
        for action in range(2, 8):
            await batch[0].acall("echo")
            assert (await batch[0].astep([action])).obs[0, ACTION] == action
        (tmp_path / "go").touch()
        return await whole

    assert asyncio.run(main()).obs[0, [TIME, ACTION]].tolist() == [1, 1]


@pytest.mark.shared_workers
def test_commands_from_several_tasks_run_in_the_order_sent(make_async):
    batch = make_async(echoes())
    batch.reset()

    async def main():
        levels = [batch.acall("set_level", level) for level in (1, 2)]
        return await asyncio.gather(
            levels[0], batch.astep([5] * 4), levels[1], batch.astep([6] * 4)
        )

    _, first, _, second = asyncio.run(main())
    assert first.infos["level"] == [1] * 4 and first.obs[:, ACTION].tolist() == [5] * 4
    assert second.infos["level"] == [2] * 4 and second.obs[:, ACTION].tolist() == [6] * 4


def test_a_timeout_on_a_loop_whose_timers_run_early():
    class EarlyLoop(asyncio.SelectorEventLoop):
        def call_later(self, delay, *args, **kwargs):
            return super().call_later(delay * 0.9, *args, **kwargs)

    with (
        AsyncBatch(echoes(9)) as batch,
        asyncio.Runner(loop_factory=EarlyLoop) as runner,
    ):
        batch.reset()
        batch.send([hang])
        with pytest.raises(TimeoutError):
            runner.run(batch.arecv(timeout=0.05))
