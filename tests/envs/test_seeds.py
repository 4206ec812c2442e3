import random
import warnings

import numpy as np
import pytest

from remoteobj import AsyncBatch, SyncBatch
from remoteobj._batch.arguments import seeds_for
from tests.support.envs import OldGym, PlainText, echoes

SEEDS_OF_ZERO = [1020616497, 1928789086, 836292513, 578975572]


def test_derived_seeds_are_distinct_ints_and_roots_share_none():
    zero, one = (seeds_for(root, range(5000)) for root in (0, 1))
    assert len({*zero, *one}) == 10_000
    assert all(type(seed) is int and 1 <= seed < 2**31 for seed in zero)


def test_derived_seeds_never_change():
    assert SyncBatch(echoes()).seed(0) == SEEDS_OF_ZERO


@pytest.mark.shared_workers
def test_a_seed_depends_only_on_root_and_id(make_batch):
    batch = make_batch(echoes(9, 9, 9))
    assert batch.seed(np.int32(0)) == SEEDS_OF_ZERO[:3]
    assert batch[[2, 1]].seed(0) == [SEEDS_OF_ZERO[2], SEEDS_OF_ZERO[1]]
    assert batch.seed() != batch.seed()


def test_a_seed_is_used_at_the_next_reset_only(make_batch):
    batch = make_batch(echoes(1, 1), True)
    assert batch.seed(np.array([5, 5])) == [5, 5]
    batch.reset()
    batch.step([0, 0])
    batch.seed([6, 6])
    for _ in range(3):
        batch.step([0, 0])
    batch.reset(seed=[0, 0])
    assert batch.get("resets") == [[(5, None), (6, None), (None, None), (0, None)]] * 2


def test_old_envs_are_seeded_by_their_method(make_batch):
    batch = make_batch([OldGym])
    batch.reset(seed=[3])
    batch.reset()
    assert batch.get("calls") == [[("seed", 3), "reset", "reset"]]


def test_text_games_get_their_seed_after_every_load(make_batch):
    batch = make_batch([PlainText] * 2)
    batch.seed([1, 2])
    for game in "ab":
        batch.load([game] * 2)
        assert batch.reset().infos["seed"] == [1, 2]


def test_an_unseedable_env_warns_once(make_batch):
    class Unseedable(OldGym):
        seed = None

    class Wrapper:
        def __init__(self):
            self.env = Unseedable()
            self.step = self.env.step

        def reset(self, **kwargs):
            return self.env.reset(**kwargs)

    batch = make_batch([Unseedable, Unseedable, Wrapper])
    with pytest.warns(UserWarning, match="envs 0-2 cannot take a seed") as caught:
        batch.seed(0)
        batch.reset(seed=1)
    assert [warning.filename for warning in caught if "seed" in str(warning.message)] == [__file__]
    with warnings.catch_warnings(action="error"):
        make_batch([Unseedable]).reset()


def draws(batch):
    return batch.apply(lambda _: (random.random(), np.random.random()))


def test_workers_global_streams_differ_and_follow_the_seed(backend, closing):
    batch = closing(AsyncBatch(echoes(9, 9), backend=backend()))
    assert len(set(np.ravel(draws(batch)))) == 4
    batch.reset(seed=[7, 7])
    first = draws(batch)
    assert first[0] == first[1]
    batch.reset(seed=[7, 8])
    again = draws(batch)
    assert again[0] == first[0] and again[1] != first[1]


@pytest.mark.shared_workers
def test_the_callers_streams_are_untouched(make_batch):
    batch = make_batch(echoes())
    before = random.getstate(), np.random.get_state()[1].tolist()
    batch.seed()
    batch.reset(seed=3)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize("root", [0, 7, 2**32, 2**128 - 1, 2**128, 2**200])
def test_derived_seeds_are_numpys_own_draws(root):
    sequences = (np.random.SeedSequence(root, spawn_key=(0, env)) for env in range(50))
    draws = [int(each.generate_state(1, np.uint64)[0]) % (2**31 - 1) + 1 for each in sequences]
    assert seeds_for(root, range(50)) == draws


def test_a_repeated_draw_is_skipped():
    seeds = seeds_for(0, range(200_000))  # That many draws have about nine repeats.
    assert len(set(seeds)) == 200_000
    assert seeds_for(0, [199_999, 5]) == [seeds[-1], seeds[5]]
