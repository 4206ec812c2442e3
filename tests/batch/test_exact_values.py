"""A batch hands on rewards, infos, actions and options as they are, or says why it cannot."""

import enum
from functools import partial

import gymnasium
import numpy as np
import pytest

from remoteobj import SyncBatch
from tests.support.compare import assert_same
from tests.support.envs import cartpole
from tests.support.gymnasium_envs import Told
from tests.support.teams import Dwindling


class Key(enum.StrEnum):
    SCORE = "score"


@pytest.mark.parametrize("odd", [1.0, 0.0, [1.0], [1.0, 2.0, 3.0], [[1.0, 2.0]]])
def test_rewards_of_two_shapes_are_refused(make_batch, odd):
    batch = make_batch([Told] * 2)
    batch.reset()
    with pytest.raises(ValueError, match="env 1 returned a reward of the shape.*env 0"):
        batch.step([{"reward": [1.0, 2.0]}, {"reward": odd}])
    assert batch.last.rewards.tolist() == [[1, 2], odd]
    assert batch.step([{"reward": [1.0, 2.0]}] * 2).rewards.shape == (2, 2)


def test_the_zero_of_a_reset_has_the_shape_of_the_other_rewards(make_batch):
    batch = make_batch([Told] * 3)
    batch[:2].reset()
    batch[1].step([{"reward": np.ones((2, 1))}])
    assert batch.last.rewards.tolist() == [[[0], [0]], [[1], [1]], [[0], [0]]]


def test_an_agents_rewards_of_two_shapes_are_refused():
    batch = SyncBatch([partial(Dwindling, scout=1, tank=9), partial(Dwindling, scout=9, tank=9)])
    batch.reset()
    with pytest.raises(ValueError, match="env 1 returned for the agent 'tank' a reward"):
        batch.step([{"scout": 1, "tank": 1}, {"scout": 1, "tank": [1, 2]}])
    step = batch.step([{"tank": 1}, {"scout": [3, 4], "tank": 1}])
    assert step.rewards["scout"].tolist() == [[0, 0], [3, 4]]


def test_a_dict_is_no_flag():
    batch = SyncBatch([Told])
    batch.reset()
    with pytest.raises(TypeError, match="one bool for each"):
        batch.step([{"terminated": {"__all__": False}}])


def test_keys_that_are_equal_keep_their_types(make_batch):
    batch = make_batch([Told])
    batch.reset(options={"obs": {"score": 1}})
    for key in "score", "score", Key.SCORE, Key.SCORE, "score":
        step = batch.step([{"obs": {key: 1}, "info": {key: 1}}])
        assert [*map(type, step.obs), *map(type, step.env_infos[0])] == [type(key)] * 2


@pytest.mark.parametrize("item", [0, [0]])
def test_a_tuple_that_stands_many_times_in_an_info_is_held_once(make_batch, item):
    batch = make_batch([Told])
    batch.reset()
    seen = batch.step([{"info": {"seen": [(item,) * 1000] * 200}}]).infos["seen"][0]
    assert len(set(map(id, seen))) == 1


@pytest.mark.shared_workers
def test_masked_actions_keep_their_masks(make_batch):
    batch = make_batch([Told] * 2)
    batch.reset()
    actions = np.ma.array([[1.0, 8.0], [8.0, 2.0]], mask=[[0, 1], [1, 0]])
    batch.step(actions)
    assert batch.apply(lambda env: env.action.tolist()) == [[1, None], [None, 2]]
    batch.step({"move": actions[:, 0]})
    assert batch.apply(lambda env: env.action["move"] is np.ma.masked) == [False, True]


@pytest.mark.extended
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_tensors_of_a_dtype_that_numpy_lacks(dtype):
    import torch

    batch = SyncBatch([Told] * 2)
    batch.reset()
    batch.step(torch.tensor([[0.5], [-3.0]]).to(getattr(torch, dtype)))
    assert_same(batch.get("action"), [np.float32([0.5]), np.float32([-3])])


@pytest.mark.parametrize("api", [None, "gymnasium", "gym"])
@pytest.mark.parametrize("kind", [gymnasium.vector.SyncVectorEnv, SyncBatch])
def test_a_vector_env_is_no_env(api, kind):
    with pytest.raises(TypeError, match="itself a vector env"):
        SyncBatch([lambda: kind([cartpole] * 2)], api=api)


def test_a_slice_may_not_leave_its_view():
    view = SyncBatch([Told] * 5)[2:4]
    for key in np.s_[:1], np.s_[:2], np.s_[:3], np.s_[1:3], np.s_[-1:], np.s_[::2]:
        with pytest.raises(IndexError, match="not in the view of envs 2, 3"):
            view[key]
    chosen = [view[key].last.ids.tolist() for key in (np.s_[:], np.s_[::-1], np.s_[3:4])]
    assert chosen == [[2, 3], [3, 2], [3]]


@pytest.mark.shared_workers
def test_a_reset_mask_picks_the_envs_to_reset(make_batch):
    batch = make_batch([Told] * 3)
    batch.reset()
    batch.step([{"obs": 1, "info": {"old": 1}}] * 3)
    options = {"reset_mask": np.array([True, False, True]), "obs": 7}
    obs, infos = batch.reset(seed=[4, 5, 6], options=options)
    assert obs.tolist() == [7, 1, 7] and infos == {"seed": [4, None, 6]}
    assert batch[1:].reset(options={"reset_mask": [False, False]}).obs.tolist() == [1, 7]
    for bad in {"reset_mask": [0, 1, 2]}, {"reset_mask": [True]}, [options] * 3:
        with pytest.raises((TypeError, ValueError), match="reset_mask"):
            batch.reset(options=bad)


class Forwarding(Told):
    def reset(self, level=0, **kwargs):
        return 0, {"got": (level, kwargs)}


class Both(Told):
    def reset(self, seed, options, level=0):
        return 0, {"got": (level, options)}


class OnlyNames(Told):
    def reset(self, level=0):
        return 0, {"got": level}


@pytest.mark.parametrize(
    ("env", "options", "got"),
    [
        (Forwarding, {"level": 1}, (1, {})),
        (Forwarding, {"level": 1, "more": 2}, (0, {"options": {"level": 1, "more": 2}})),
        (Both, {"level": 1}, (1, None)),
        (Both, {"seed": 1}, (0, {"seed": 1})),
        (Both, {}, (0, {})),
        (OnlyNames, {"level": 1}, 1),
    ],
)
def test_options_go_by_name_or_whole_and_never_both(env, options, got):
    assert SyncBatch([env]).reset(options=options).infos["got"] == [got]


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.Wrapper])
def test_a_seed_method_is_preferred_to_a_reset_that_names_no_seed(wrap):
    class Seeded(Forwarding):
        def seed(self, seed):
            self.given = seed

    batch = SyncBatch([lambda: wrap(Seeded())])
    ((_, kwargs),) = batch.reset(seed=[3]).infos["got"]
    assert kwargs.get("seed") is None and batch.get("given") == [3]
