import gymnasium
import numpy as np
import psutil
import pytest

from examples.games import make_env
from remoteobj import AsyncBatch
from tests.support.branches import assert_branches_are_exact, check_a_chain_leaks_nothing

pytestmark = pytest.mark.extended


@pytest.mark.parametrize(
    "name", ["LunarLander-v3", "BipedalWalker-v3", "HalfCheetah-v5", "ale_py:ALE/Pong-v5"]
)
def test_native_envs_branch_exactly(name):
    with AsyncBatch([lambda: gymnasium.make(name, max_episode_steps=120)] * 2, True) as batch:
        (space := batch.single_action_space).seed(0)
        assert_branches_are_exact(batch, lambda _: space.sample(), steps_before=40, most_steps=250)


@pytest.mark.soak
@pytest.mark.timeout(200)
def test_a_chain_of_1000_snapshots_leaks_nothing():
    check_a_chain_leaks_nothing(1000)


@pytest.mark.release
@pytest.mark.timeout(600)
@pytest.mark.parametrize("loads", [150, pytest.param(1000, marks=pytest.mark.soak)])
def test_recycling_bounds_memory(games, loads):
    sizes = []
    with AsyncBatch([make_env], recycle_after=50) as batch:
        for load in range(loads):
            batch.load([games[load % 2]])
            batch.reset()
            sizes.append(psutil.Process(batch.envs[0].pid).memory_info().rss / 2**20)
    print(f"MiB: {sizes[0]:.0f} at first, {max(sizes[:100]):.0f} and {max(sizes):.0f} at most")
    assert np.max(sizes) < np.max(sizes[:100]) + 5
