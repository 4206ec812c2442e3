import asyncio
import os
import pickle
import random
import signal
import time
from functools import partial

import numpy as np
import psutil
import pytest

from remoteobj import AsyncBatch, ClosedError, SyncBatch, WorkerDied
from tests.support.branches import assert_branches_are_exact, check_a_chain_leaks_nothing
from tests.support.compare import assert_same, fields
from tests.support.envs import ACTION, ID, NOISE, TIME, Echo, echoes
from tests.support.objects import hang, kill_self
from tests.support.processes import descendants, eventually, is_gone, start_script


class Gambler(Echo):
    def step(self, action):
        return super().step(random.randrange(2**30) + np.random.randint(2**30))


class Waiting(Echo):
    async def step(self, action):
        await asyncio.sleep(0.001)
        return super().step(action)


@pytest.mark.matrix
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize(
    ("env", "options"), [(Gambler, {}), (Gambler, {"isolate_rng": False}), (Waiting, {})]
)
def test_what_follows_is_what_would_have_followed(closing, env, options, mode):
    batch = closing(AsyncBatch([lambda: env(0, 4)] * 2, mode, **options))
    assert_branches_are_exact(batch, lambda last: 1, steps_before=2, most_steps=20)


def test_a_restore_remembers_that_an_inner_layer_was_reset(closing):
    batch = closing(AsyncBatch(echoes(1), on_crash="restart"))
    batch.reset()
    batch.step([1])
    batch.call("unwrapped.reset")
    snapshot = closing(batch.snapshot())
    batch.step([2])
    batch.restore(snapshot)
    step = batch.step([kill_self])
    assert step.crashed[0] and not step.terminated[0] and step.rewards[0] == 0


def test_a_snapshot_holds_the_episode_the_seed_and_the_settings(closing):
    batch = closing(AsyncBatch(echoes(1, 9, 9), on_crash="restart"))
    batch[:2].reset(seed=0)
    batch.broadcast("set_level", 4)
    batch[:2].step([5, 5])
    batch.seed([7, 8, 9])
    snapshot, then = batch.snapshot(), batch.last
    assert len(snapshot) == 3 and repr(snapshot) == "<Snapshot of envs 0-2: open>"
    batch.broadcast("set_level", 5)
    expected = batch.reset().obs[:, NOISE].tolist()

    assert_same(fields(batch.restore(snapshot)), fields(then))
    with pytest.raises(RuntimeError, match="env 2 had no successful reset"):
        batch.step([0, 0, 0])
    step = batch[:2].step([0, 0])
    assert (step.replayed.tolist(), step.obs[:, TIME].tolist()) == ([True, False], [1, 2])
    assert batch.stats().lengths.tolist() == [1, 2, 0]

    batch[::-1].restore(snapshot)
    assert batch.reset().obs[:, NOISE].tolist() == expected[::-1]
    assert batch.step([0, 0, 0]).obs[:, ID].tolist() == [2, 1, 0]
    assert batch.step([kill_self, 0, 0]).crashed.tolist() == [True, False, False]
    assert batch.get("level") == [4, 4, 4]


def test_restoring_discards_steps_and_replaces_dead_or_stuck_workers(closing):
    batch = closing(AsyncBatch(echoes(99, 99, 99)))
    batch.reset()
    batch.send([1, 1, 1])
    snapshot = batch.snapshot()  # It waits for that step.
    batch.recv()
    batch.send([kill_self, hang, lambda: time.sleep(0.3)])
    assert batch.restore(snapshot).obs[:, TIME].tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="0 step"):
        batch.recv()
    assert batch.step([2, 2, 2]).obs[:, TIME].tolist() == [2, 2, 2]
    assert batch.last.obs[:, TIME].tolist() == [2, 2, 2]


def test_a_killed_snapshot_leaves_the_batch_as_it_was(closing):
    batch = closing(AsyncBatch(echoes(99, 99)))
    batch.reset()
    before = descendants()
    snapshot = batch.snapshot()
    batch.step([0, 0])
    pids, both = batch.stats().pids.tolist(), descendants()
    os.kill(max(both - before), signal.SIGKILL)
    with pytest.raises(WorkerDied, match=r"the snapshot of env \d .*SIGKILL.*batch is as it was"):
        batch.restore(snapshot)
    assert batch.stats().pids.tolist() == pids
    assert batch.step([0, 0]).obs[:, TIME].tolist() == [2, 2]
    assert descendants() < both


def test_misuse_is_refused(closing):
    batch, other = closing(AsyncBatch(echoes(9, 9, 9))), closing(AsyncBatch(echoes(9)))
    snapshot = batch[:2].snapshot()
    with pytest.raises(ValueError, match="of 2 envs cannot be restored into 3"):
        batch.restore(snapshot)
    with pytest.raises(ValueError, match="another batch"):
        other.restore(snapshot)
    with pytest.raises(TypeError, match=r"what snapshot\(\) returned"):
        batch.restore(None)
    snapshot.close()
    with pytest.raises(ClosedError, match="snapshot is closed"):
        batch[:2].restore(snapshot)

    with pytest.raises(RuntimeError, match="envs 0, 1 share a worker"):
        closing(AsyncBatch(echoes(), workers=2))[0].snapshot()
    with pytest.raises(RuntimeError, match="your own process.*replay"):
        SyncBatch(echoes(9)).snapshot()
    mixed = closing(AsyncBatch(echoes(9, 9), use_caller=True))
    with pytest.raises(RuntimeError, match="your own process"):
        mixed.restore(mixed[1].snapshot())


def test_snapshots_idle_and_end_with_their_owners(tmp_path):
    with AsyncBatch(echoes(99, log=tmp_path / "log")) as batch:
        batch.reset()
        before = descendants()
        closed, dropped, kept = (batch.snapshot() for _ in range(3))
        closed.close()
        assert len(descendants() - before) == 2
        del dropped
        assert eventually(lambda: len(descendants() - before) == 1)
        idle = psutil.Process(*(descendants() - before))
        switches = idle.num_ctx_switches()
        time.sleep(0.3)
        assert idle.num_ctx_switches() == switches
        batch.restore(kept)
        assert not (tmp_path / "log").exists()
    assert (tmp_path / "log").read_text() == "closed\n"
    kept.close()


def test_asyncio_and_a_restore_that_is_cancelled(closing):
    batch = closing(AsyncBatch(echoes(99, 99, 99)))

    async def main():
        await batch.aload(["a", "b", "c"])
        await batch.areset()
        snapshot = await batch[0].asnapshot()
        for turns in range(4):
            task = asyncio.create_task(batch.arestore(snapshot))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            await batch.astep([0, 0, 0])
        return await asyncio.gather(*(env.arestore(snapshot) for env in batch))

    assert [step.obs[0, TIME] for step in asyncio.run(main())] == [0, 0, 0]
    assert batch.get("game") == ["a"] * 3 and eventually(lambda: len(descendants()) == 4)


def test_nothing_outlives_a_killed_caller(tmp_path):
    source = """
        import time
        from remoteobj import AsyncBatch
        from tests.support.envs import echoes
        batch = AsyncBatch(echoes(9, log="log"))
        snapshots = [batch.snapshot() for _ in range(5)]
        batch.restore(snapshots[0])
        print(flush=True)
        time.sleep(100)
    """
    with start_script(tmp_path, source) as caller:
        caller.stdout.readline()
        family = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    assert len(family) >= 7 and eventually((tmp_path / "log").exists)
    assert eventually(lambda: all(map(is_gone, (each.pid for each in family))))
    assert (tmp_path / "log").read_text() == "closed\n"


@pytest.mark.release
def test_a_chain_of_snapshots_leaks_nothing():
    check_a_chain_leaks_nothing(50)


def test_a_batch_closes_its_envs_and_not_their_snapshots(tmp_path):
    class Saving(Echo):
        def close(self):
            (tmp_path / str(self.id)).write_text(str(self.time))

    with AsyncBatch([partial(Saving, env) for env in range(6)]) as batch:
        batch.reset()
        snapshot = batch.snapshot()
        batch.step([0] * len(snapshot))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["1"] * 6


def test_a_killed_supervisor_is_named(closing):
    batch = closing(AsyncBatch(echoes(9)))
    os.kill(supervisor := psutil.Process(batch.envs[0].pid).ppid(), signal.SIGKILL)
    assert eventually(lambda: is_gone(supervisor))
    with pytest.raises(RuntimeError, match=r"supervisor.*recycle\(\)"):
        batch.snapshot()
    batch.recycle()
    assert len(batch.snapshot()) == 1


class Lucky:
    """Observes as `Echo` does, with a draw in place of the action. It has no `np_random`."""

    luck = time = 0

    def reset(self):
        return np.zeros(5, np.int64), {}

    def step(self, action):
        self.time += 1
        return np.array([0, 0, self.time, self.draw(), 0]), 0.0, False, False, {}

    def draw(self):
        return self.luck


class Dice(Lucky):
    """Draws from a generator that it keeps under the given name."""

    def __init__(self, name, generator):
        setattr(self, name, generator)
        self.roll = generator.random  # Replacing the generator would not reach this.

    def draw(self):
        return int(self.roll() * 2**30)


class SeededByMethod(Lucky):
    def seed(self, seed):
        self.luck = seed


class SeededByCoroutine(SeededByMethod):
    async def seed(self, seed):
        await asyncio.sleep(0)
        self.luck = seed


@pytest.mark.parametrize(
    "factory",
    [
        lambda: Gambler(0, 99),
        lambda: Dice("np_random", np.random.default_rng(0)),
        lambda: Dice("np_random", np.random.RandomState(0)),
        lambda: Dice("own", random.Random(0)),
        SeededByMethod,
        SeededByCoroutine,
    ],
)
def test_a_seed_gives_each_branch_its_own_luck_without_a_reset(closing, factory):
    batch = closing(AsyncBatch([factory] * 3))
    batch.reset()
    batch.step([0, 0, 0])
    snapshot = batch[0].snapshot()

    def draws(seed):
        assert batch.restore(snapshot, seed=seed).obs[:, TIME].tolist() == [1, 1, 1]
        return batch.step([0, 0, 0]).obs[:, ACTION].tolist()

    unseeded = draws(None)
    assert len(set(unseeded)) == 1
    seeded = draws(1)
    assert len({*unseeded, *seeded, *draws(2)}) == 7
    assert draws(1) == seeded
    first, second, third = draws([5, 5, None])
    assert first == second != third == unseeded[0]
    asyncio.run(batch[1].arestore(snapshot, seed=1))
    assert batch[1].step([0]).obs[0, ACTION] == seeded[1]


def test_a_branchs_seed_replaces_one_that_was_waiting_for_a_reset(closing):
    batch = closing(AsyncBatch(echoes(9, 9)))
    expected = batch.reset(seed=[3, 4]).obs[:, NOISE].tolist()
    batch.seed([7, 7])
    batch.restore(batch[0].snapshot(), seed=[3, 4])
    assert batch.reset().obs[:, NOISE].tolist() == expected


@pytest.mark.parametrize("seed", [-1, [1], [1, -1], "1", 0.5])
def test_a_bad_seed_restores_nothing(closing, seed):
    batch = closing(AsyncBatch(echoes(9, 9)))
    batch.reset()
    snapshot = batch.snapshot()
    batch.step([0, 0])
    with pytest.raises((TypeError, ValueError), match="seed"):
        batch.restore(snapshot, seed=seed)
    assert batch.step([0, 0]).obs[:, TIME].tolist() == [2, 2]


def test_a_view_has_its_own_size_and_the_batchs_ids(closing):
    batch = closing(SyncBatch(echoes(9, 9, 9)))
    assert (batch.num_envs, batch.ids) == (3, (0, 1, 2))
    view = batch[[2, 0]]
    assert (view.num_envs, view.ids) == (2, (2, 0))
    assert view.reset().ids.tolist() == list(view.ids)


def test_a_branchs_seed_reaches_its_action_space_and_shows_in_gymnasium(closing):
    batch = closing(AsyncBatch(echoes(9, 9)))
    batch.reset(seed=0)
    batch.call("action_space.seed", 0)
    batch.restore(batch[0].snapshot(), seed=[5, 6])
    first, second = batch.apply(lambda env: [env.action_space.sample() for _ in range(9)])
    assert first != second
    assert batch.get("np_random_seed") == [5, 6]


def test_a_snapshot_refuses_to_be_pickled_and_names_the_way_to_save_a_run(closing):
    batch = closing(AsyncBatch(echoes(9)))
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(batch.snapshot())
