import random

import gymnasium
import pytest

from examples.games import make_env
from remoteobj import AsyncBatch
from tests.support.branches import assert_branches_are_exact


@pytest.mark.release
def test_textworld_branches_exactly(games):
    dice = random.Random(0)

    def choose(last):
        return dice.choice(last.infos["admissible_commands"][0])

    with AsyncBatch([make_env] * 2, True) as batch:
        batch.load([games[1], games[0]])
        assert_branches_are_exact(batch, choose, steps_before=4, most_steps=400)


def test_minigrid_branches_exactly():
    env_fns = [lambda: gymnasium.make("minigrid:MiniGrid-DoorKey-5x5-v0", max_steps=30)] * 2
    dice = random.Random(0)
    with AsyncBatch(env_fns, True) as batch:
        assert_branches_are_exact(batch, lambda _: dice.randrange(6), 10, most_steps=70)
