import asyncio
import logging
from functools import partial

import gymnasium
import pytest

from remoteobj import SyncBatch
from tests.support.compare import assert_same, fields
from tests.support.envs import Echo, echoes
from tests.support.objects import raise_


class Remote(Echo):
    """Later envs answer sooner."""

    async def pause(self):
        await asyncio.sleep(0.002 * (4 - self.id))

    async def load(self, game):
        await self.pause()
        logging.getLogger("remote").warning("loaded %s", game)
        super().load(game)

    async def reset(self, *, seed=None, options=None):
        await self.pause()
        return super().reset(seed=seed, options=options)

    async def step(self, action):
        await self.pause()
        return super().step(action)

    async def close(self):
        await self.pause()
        super().close()


@pytest.mark.parametrize("mode", [False, "next_step", "same_step"])
def test_async_envs_give_the_results_of_plain_ones(make_batch, mode, tmp_path):
    lengths = 1, 2, 3, 9
    env_fns = [partial(Remote, *pair, tmp_path / "log") for pair in enumerate(lengths)]
    ours, plain = make_batch(env_fns, mode), SyncBatch(echoes(*lengths), mode)
    for batch in ours, plain:
        batch.load(list("abcd"))
    assert_same(tuple(ours.reset(seed=0)), tuple(plain.reset(seed=0)))
    for action in range(6):
        assert_same(fields(ours.step([action] * 4)), fields(plain.step([action] * 4)))
    assert_same(ours.call("reset"), plain.call("reset"))
    with pytest.raises(KeyError, match="env 1"):
        ours.step([0, *[partial(raise_, KeyError())] * 3])
    with pytest.raises(FileNotFoundError):
        ours.load(["missing"] * 4)
    ours.close()
    assert (tmp_path / "log").read_text() == "closed\n" * 4


@pytest.mark.contract
def test_the_envs_of_one_worker_wait_together(make_async, caplog):
    class Meeting(Remote):
        async def step(self, action):
            barrier = vars(asyncio.get_running_loop()).setdefault("barrier", asyncio.Barrier(16))
            await barrier.wait()
            return Echo.step(self, action)

    batch = make_async([Meeting] * 16, workers=1, on_error="truncate")
    batch.load(range(16))
    messages = {record.getMessage() for record in caplog.records if record.name == "remote"}
    assert messages == {f"loaded {env} (in env {env})" for env in range(16)}
    batch.reset()
    assert batch.step([0] * 15 + [partial(raise_, KeyError())]).dones.tolist()[-2:] == [False, True]


def test_a_sync_batch_of_async_envs_works_inside_a_loop():
    async def main():
        async with SyncBatch([Remote] * 2) as batch:
            await batch.areset()
            return await batch.astep([0, 0])

    assert asyncio.run(main()).rewards.tolist() == [1, 1]


def test_options_become_keywords_where_reset_has_no_such_parameter(make_batch):
    class Named(gymnasium.Env):
        def reset(self, seed=None, level=0):
            return level, {}

    class Open(Named):
        def reset(self, **kwargs):
            return kwargs["options"]["level"], {}

    class Passing(gymnasium.Wrapper):
        def reset(self, **kwargs):
            return self.env.reset(**kwargs)

    class Both(Named):
        def reset(self, seed=None, level=0, **kwargs):
            return level + kwargs.get("options", {}).get("level", 0), {}

    batch = make_batch([Named, Open, lambda: Passing(Named()), Both, lambda: Passing(Both())])
    assert batch.reset(seed=0, options={"level": 3}).obs.tolist() == [3] * 5
    assert batch[3].reset(options={"level": 4, "depth": 1}).obs == 4
    with pytest.raises(TypeError, match="'depth'"):
        batch[0].reset(options={"depth": 3})
