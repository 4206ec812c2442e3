import asyncio
import os
import signal
import socket
import time
from functools import partial
from pathlib import Path

import pytest

from remoteobj import AsyncBatch, SyncBatch
from tests.support.branches import assert_branches_are_exact
from tests.support.compare import assert_same, fields
from tests.support.envs import ACTION, EPISODE, ID, NOISE, Echo, echoes
from tests.support.processes import is_gone


class Forgetful(Echo):
    """Nothing but its random numbers tells its episodes apart."""

    def reset(self, **kwargs):
        self.episode = 0
        return super().reset(**kwargs)


def pids(batch):
    return [env.pid for env in batch.envs]


@pytest.mark.smoke
@pytest.mark.shared_workers
@pytest.mark.contract
def test_recycling_keeps_games_settings_and_counts(make_batch, tmp_path):
    batch = make_batch(echoes(2, 2, 2, 2, log=tmp_path / "log"), True)
    batch.load(list("abcd"))
    batch.broadcast("set_level", 3)
    batch.reset(seed=0)
    batch.step([0] * 4)
    batch.send([0] * 4)
    batch.recycle()
    assert (tmp_path / "log").read_text() == "closed\n" * 4
    with pytest.raises(RuntimeError, match="call reset"):
        batch.step([0] * 4)
    assert batch.reset().obs[:, EPISODE].tolist() == [1] * 4
    assert (batch.get("game"), batch.get("level")) == (list("abcd"), [3] * 4)
    stats = batch.stats()
    assert [*stats.steps, *stats.episodes, *stats.restarts] == [2] * 4 + [1] * 4 + [0] * 4


def test_only_whole_workers_are_recycled(closing):
    batch = closing(AsyncBatch(echoes(), workers=2))
    with pytest.raises(ValueError, match="envs 2, 3 share a worker"):
        batch[:3].recycle()
    before = pids(batch)
    batch[:2].recycle()
    assert is_gone(before[0]) and pids(batch)[2:] == before[2:]
    for bad in {"recycle_after": 0}, {"recycle_after": 2, "use_caller": True}:
        with pytest.raises(ValueError, match="recycle_after"):
            AsyncBatch(echoes(), **bad)


def test_runs_that_seed_every_reset_are_unchanged(make_async):
    env_fns = [partial(Forgetful, env, 3) for env in range(4)]
    plain, recycled, seen = SyncBatch(env_fns), make_async(env_fns, recycle_after=2), set()
    for episode in range(3):
        for batch in plain, recycled:
            batch.load([episode] * 4)
            batch.reset(seed=episode)
        for action in range(2):
            assert_same(fields(recycled.step([action] * 4)), fields(plain.step([action] * 4)))
        seen.add(recycled.envs[0].pid)
    assert len(seen) >= 2 and recycled.get("game") == [2] * 4


@pytest.mark.matrix
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize("lengths", [(2, 2, 2, 2), (2, 3, 1, 2)])
@pytest.mark.posix
def test_no_row_shows_a_recycling_between_episodes(closing, mode, lengths):
    def play(batch, uses_send):
        batch.reset(seed=0, options={"kept": 1}, keep_options=True)
        steps, seen = [], set()
        for action in range(24):
            if uses_send:
                batch.send([action] * 4)
            steps.append(fields(batch.recv() if uses_send else batch.step([action] * 4)))
            assert_same(fields(batch.last), steps[-1])
            seen.add(batch.envs[0].pid)
        assert batch.get("resets")[0][-1][1] == {"kept": 1}
        return steps, len(seen), batch.stats()

    def without_noise(step):
        final = tuple(None if obs is None else obs[:NOISE] for obs in step["final_obs"])
        return step | {"obs": step["obs"][:, :NOISE], "final_obs": final}

    env_fns = [partial(Forgetful, *pair) for pair in enumerate(lengths)]
    make = partial(AsyncBatch, env_fns, mode, workers=2, recycle_after=5)
    (first, workers, stats), (second, *_) = (play(closing(make()), each) for each in (False, True))
    expected, _, expected_stats = play(SyncBatch(env_fns, mode), False)
    assert workers >= 2
    assert_same(first, second)
    assert_same([*map(without_noise, first)], [*map(without_noise, expected)])
    assert_same(
        [stats.steps, stats.mean_returns], [expected_stats.steps, expected_stats.mean_returns]
    )


@pytest.mark.posix
def test_a_port_is_free_for_the_new_env_and_other_tasks_carry_on(closing, tmp_path):
    class Server(Echo):
        def __init__(self):
            super().__init__()
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.bind(f"\0{tmp_path}")

        def close(self):
            self.socket.close()

    batch = closing(AsyncBatch([Server], recycle_after=1))

    async def main():
        for _ in range(3):
            _, names = await asyncio.gather(batch.areset(), batch.acall("render"))
            assert names == ["env 0"]

    asyncio.run(main())
    assert batch.last.obs[0, EPISODE] == 1


def test_a_game_that_is_replaced_need_not_exist_any_more(closing, tmp_path):
    class Reader(Echo):
        def load(self, game):
            self.game = Path(game).read_text()

    batch = closing(AsyncBatch([Reader], recycle_after=1))
    for name in "ab":
        (tmp_path / name).write_text(name)
        batch.load([tmp_path / name])
        batch.reset()
        (tmp_path / name).unlink()
    assert batch.get("game") == ["b"]


@pytest.mark.matrix
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.posix
def test_branches_stay_exact_and_keep_their_factory(closing, mode):
    env_fns = [partial(Forgetful, env, 2) for env in range(2)]
    batch = closing(AsyncBatch(env_fns, mode, recycle_after=1))
    assert_branches_are_exact(batch[0], lambda _: 1, steps_before=1, most_steps=12, episodes=3)
    batch.restore(batch[0].snapshot())
    obs = batch.reset().obs
    assert obs[:, ID].tolist() == [0, 0] and obs[0, NOISE] != obs[1, NOISE]


@pytest.mark.posix
def test_a_step_that_nobody_collects_is_still_reset(closing):
    batch = closing(AsyncBatch(echoes(1), "same_step", recycle_after=1))
    batch.reset()
    batch.send([3])
    restored = batch.restore(batch.snapshot())
    assert restored.was_reset[0] and restored.final_obs[0][ACTION] == 3

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(batch.astep([partial(time.sleep, 0.3)]), 0.1)

    asyncio.run(give_up())
    assert batch.step([5]).final_obs[0][ACTION] == 5 and batch.stats().lengths.tolist() == [1]


def test_a_recycling_that_is_given_up_lets_the_env_close(closing, tmp_path):
    class Slow(Echo):
        def close(self):
            time.sleep(0.3)
            super().close()

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(batch.areset(), 0.1)

    batch = closing(AsyncBatch([partial(Slow, log=tmp_path / "log")], recycle_after=1))
    batch.reset()
    asyncio.run(give_up())
    assert batch.reset().obs[0, EPISODE] == 1 and (tmp_path / "log").read_text() == "closed\n"


@pytest.mark.matrix
@pytest.mark.posix
@pytest.mark.parametrize("way", ["step", "early", "send", "call"])
def test_recycling_replaces_a_worker_that_is_stuck(closing, way):
    batch = closing(AsyncBatch(echoes(9, 9)))
    batch.broadcast("set_level", 3)
    batch.reset()
    batch.step([0, 0])
    before = pids(batch)

    def interrupt_and_hang(caller=os.getpid(), delay=0 if way == "early" else 0.3):  # noqa: B008
        time.sleep(delay)
        os.kill(caller, signal.SIGINT)
        time.sleep(600)

    if way == "send":
        batch.send([0, partial(time.sleep, 600)])
    else:
        with pytest.raises(KeyboardInterrupt):
            if way == "call":
                batch[1].apply(lambda _: interrupt_and_hang())
            else:
                batch.step([0, interrupt_and_hang])
    batch.recycle()
    assert all(map(is_gone, before)) and batch.get("level") == [3, 3]
    assert batch.reset().obs[:, EPISODE].tolist() == [1, 1]


def test_recycling_waits_for_a_slow_command_that_has_a_future(closing):
    batch = closing(AsyncBatch(echoes(9)))
    batch.reset()
    batch.send([0])
    slow = batch.envs[0].apply(lambda _: time.sleep(3) or "finished")
    batch.recycle()
    assert slow.result() == "finished"
