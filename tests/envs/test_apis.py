"""Telling env APIs apart."""

from collections import namedtuple

import numpy as np
import pytest

from remoteobj import Dialect, SyncBatch
from tests.support.compare import assert_same
from tests.support.envs import Echo, OldGym, PlainText


class PlainGymnasium:
    def reset(self, seed=None):
        return seed or 0, {"fresh": True}

    def step(self, action):
        return action, 1.0, False, np.True_, {}


class TupleObservation(OldGym):
    """Its `reset` looks just like Gymnasium's."""

    def reset(self):
        return 0, {"part": 0}

    def step(self, action):
        return (1, {"part": 1}), 0.0, False, {}


def test_a_plain_gym_class_is_never_probed(make_batch):
    batch = make_batch([lambda: OldGym(1), lambda: OldGym(1, {"TimeLimit.truncated": True})])
    assert batch.reset().infos == {}
    _, rewards, dones, infos = step = batch.step([0, 0])
    assert_same(rewards, np.ones(2))
    assert dones.all() and infos == {"TimeLimit.truncated": [None, True]}
    assert step.terminated.tolist() == [True, False] and step.truncated.tolist() == [False, True]
    assert batch.get("calls") == [["reset", "step"]] * 2
    assert batch.single_observation_space is None


def test_a_plain_gymnasium_class(make_batch):
    batch = make_batch([PlainGymnasium] * 2)
    assert batch.reset(seed=[4, 5]).obs.tolist() == [4, 5]
    _, _, terminated, truncated, _ = batch.step([1, 2])
    assert truncated.all() and not terminated.any()


def test_a_plain_text_game(make_batch):
    batch = make_batch([PlainText])
    batch.load(["cave"])
    assert batch.reset().obs == ("cave starts",)
    batch.step(["look"])
    obs, scores, dones, _ = batch.step(["win"])
    assert (obs, scores.tolist(), dones.tolist()) == (("you win",), [2], [True])


def test_real_ambiguity_asks_for_api(make_batch):
    batch = make_batch([TupleObservation])
    batch.reset()
    with pytest.raises(TypeError, match="Pass api="):
        batch.step([0])
    batch = make_batch([TupleObservation], api="gym")
    assert_same(batch.reset().obs, (np.array([0]), {"part": np.array([0])}))


def test_a_wrong_api_is_explained():
    batch = SyncBatch([PlainGymnasium], api="textworld")
    batch.reset()
    with pytest.raises(TypeError, match="returned 5 values.*Pass api="):
        batch.step([0])


def test_a_mix_is_refused(make_batch):
    batch = make_batch([Echo, OldGym])
    with pytest.raises(TypeError, match="env 0 is 'gymnasium', env 1 is 'gym'"):
        batch.reset()


def test_a_dialect_of_ones_own(make_batch):
    class Game:
        def restart(self):
            self.left = 2
            return {"view": self.left}

        def act(self, move):
            self.left -= move
            return {"view": self.left, "points": 10, "over": not self.left}

    class GameDialect(Dialect):
        tells_truncation = False

        def reset(self, env, **kwargs):
            return env.restart()

        def step(self, env, action):
            return env.act(action)

        def read_reset(self, env, result):
            return result["view"], {}

        def read_step(self, env, result):
            return result["view"], result["points"], result["over"], False, {}

    batch = make_batch([Game] * 2, "same_step", api=GameDialect)
    with pytest.warns(UserWarning, match="cannot take a seed"):
        batch.reset(seed=0)
    obs, rewards, dones, _ = batch.step([1, 2])
    assert (obs.tolist(), rewards.tolist(), dones.tolist()) == ([1, 2], [10, 10], [False, True])


TimeStep = namedtuple("TimeStep", "step_type reward discount observation")


class Swing:
    """dm_env's interface on a plain class. The action is the discount at which it ends, if any."""

    def __init__(self, form=TimeStep):
        self.form = form

    def reset(self):
        return self.form(0, None, None, {"angle": np.zeros(1)})

    def step(self, end):
        return self.form(
            1 + (end is not None), 0.5, 1.0 if end is None else end, {"angle": np.ones(1)}
        )


def test_a_time_step_is_read_as_one(make_batch):
    batch = make_batch([Swing] * 3)
    assert batch.reset().obs["angle"].tolist() == [[0]] * 3
    obs, rewards, terminated, truncated, infos = batch.step([None, 0.0, 1.0])
    assert obs["angle"].tolist() == [[1]] * 3 and rewards.tolist() == [0.5] * 3
    assert (terminated.tolist(), truncated.tolist()) == ([False, True, False], [False, False, True])
    assert infos == {"discount": [1, 0, 1]}


@pytest.mark.parametrize(
    "form", [lambda *fields: fields, namedtuple("Other", "last reward discount observation")]
)
def test_four_fields_that_are_not_gyms_ask_for_api(form):
    with pytest.raises(TypeError, match="Pass api="):
        SyncBatch([lambda: Swing(form)]).reset()
    batch = SyncBatch([lambda: Swing(form)], api="dm_env")
    batch.reset()
    assert batch.step([0.0]).terminated.all()


@pytest.mark.parametrize("result", [TimeStep(1, 0.5, 1.0, {}), (1, 0.5, 1.0, np.zeros(2))])
def test_a_time_step_is_refused_as_a_gym_step_unless_that_api_is_asked_for(result):
    believed = SyncBatch([OldGym], api="gym")
    believed.reset()
    believed.set("step", lambda _: result)
    assert believed.step([0]).rewards == 0.5
    batch = SyncBatch([OldGym])
    batch.reset()
    batch.set("step", lambda _: result)
    with pytest.raises(TypeError, match="not Gym's four values.*Pass api="):
        batch.step([0])


@pytest.mark.parametrize("obs", [(0, None, None, 0), (np.ones(1), None, None, np.ones(1))])
@pytest.mark.parametrize("done", [0, 0.0, np.float32(0)])
def test_a_gym_env_may_observe_none_and_say_done_by_a_number(obs, done):
    class Odd:
        def reset(self):
            return obs

        def step(self, action):
            return obs, 1.0, done + action, {}

    batch = SyncBatch([Odd] * 2)
    assert batch.reset().obs[1] == (None, None)
    assert batch.step([0, 1]).dones.tolist() == [False, True]
