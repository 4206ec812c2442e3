import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from remoteobj.compat.sb3 import SubprocVecEnv
from tests.support.compare import assert_same
from tests.support.envs import cartpole, echoes
from tests.support.gymnasium_envs import (
    BOX,
    LOOSE_OBSERVATIONS,
    Constant,
    HalfPorted,
    Samples,
    counted_cartpole,
)
from tests.support.objects import kill_self

pytestmark = [pytest.mark.extended, pytest.mark.timeout(180)]
# Its default start method would leave a fork server running after the test.
Original = partial(vec_env.SubprocVecEnv, start_method="fork")


def test_step_for_step(closing, backend):
    env_fns = [counted_cartpole] * 3
    ours, theirs = (
        closing(SubprocVecEnv(env_fns, workers=2, backend=backend())),
        closing(Original(env_fns)),
    )
    assert isinstance(ours, vec_env.VecEnv) and ours.seed(4) == theirs.seed(4)
    for envs in ours, theirs:
        envs.set_options({"low": -0.01, "high": 0.01})
    assert_same(ours.reset(), theirs.reset())
    endings = set()
    for actions in np.random.default_rng(0).integers(2, size=(80, 3)):
        assert_same(ours.step(actions), expected := theirs.step(actions))
        assert list(ours.reset_infos) == list(theirs.reset_infos)
        endings |= {i["TimeLimit.truncated"] for i in expected[3] if "terminal_observation" in i}
    assert endings == {False, True}


@pytest.mark.parametrize(
    "space", [spaces.Dict(box=BOX, n=spaces.Discrete(3)), spaces.Tuple([BOX, spaces.Discrete(3)])]
)
def test_nested_observations(closing, space):
    ours, theirs = (
        closing(kind([partial(Samples, space)] * 2)) for kind in (SubprocVecEnv, Original)
    )
    ours.seed(0)
    theirs.seed(0)
    assert_same(ours.reset(), theirs.reset())


def test_methods_attributes_and_images(closing):
    env_fns = [partial(gymnasium.make, "CartPole-v1", render_mode="rgb_array")] * 3
    ours, theirs = closing(SubprocVecEnv(env_fns)), closing(Original(env_fns))

    def exercise(envs):
        envs.seed(0)
        envs.reset()
        envs.set_attr("new", 5, indices=[0, 2])
        return [
            envs.get_attr("new", [2, 0, 0]),
            envs.get_attr("gravity", -1),
            (envs.has_attr("new"), envs.has_attr("gravity")),
            envs.env_method("get_wrapper_attr", name="tau", indices=range(2)),
            envs.env_is_wrapped(gymnasium.wrappers.TimeLimit, indices=1),
            envs.env_is_wrapped(Monitor),
            envs.get_images(),
            envs.render(),
        ]

    assert_same(exercise(ours), exercise(theirs))


def test_workers_do_not_import_torch(closing):
    envs = closing(SubprocVecEnv([cartpole] * 2))
    envs.reset()
    envs.step(np.zeros(2, int))
    assert envs.env_is_wrapped(Monitor) == [False, False]
    envs.set_attr("has_torch", lambda: "torch" in sys.modules)
    assert envs.env_method("has_torch") == [False, False]


def test_a_crash_is_a_truncation(closing):
    envs = closing(SubprocVecEnv(echoes(9, 9), on_crash="restart"))
    first = envs.reset()
    _, _, dones, infos = envs.step([0, kill_self])
    assert (
        dones.tolist() == [False, True] and infos[1]["TimeLimit.truncated"] and infos[1]["crashed"]
    )
    assert_same(infos[1]["terminal_observation"], first[1])


def test_ppo_learns_the_same_weights(closing):
    def train(kind):
        envs = closing(make_vec_env(cartpole, 2, seed=0, vec_env_cls=kind))
        envs = vec_env.VecNormalize(vec_env.VecFrameStack(envs, 2))
        model = PPO("MlpPolicy", envs, n_steps=64, batch_size=32, n_epochs=2, seed=0)
        untrained = model.policy.action_net.weight.clone()
        model.learn(512)
        assert not torch.equal(model.policy.action_net.weight, untrained)
        return model.policy.parameters_to_vector(), evaluate_policy(model, envs, 4)

    assert_same(train(SubprocVecEnv), train(Original))


@pytest.mark.parametrize(("space", "observations"), LOOSE_OBSERVATIONS)
def test_observations_that_only_roughly_fit_their_space(closing, space, observations):
    env_fns = [partial(Constant, space, obs) for obs in observations]
    assert_same(*(closing(kind(env_fns)).reset() for kind in (SubprocVecEnv, Original)))


def test_a_method_named_load_is_just_a_method(closing):
    envs = closing(SubprocVecEnv(echoes(9)))
    envs.reset()
    envs.env_method("load", "weights")
    assert envs.step([0])[1].tolist() == [1] and envs.get_attr("game") == ["weights"]


def test_its_video_recorder_finds_the_envs_frame_rate(closing, tmp_path):
    envs = closing(SubprocVecEnv([partial(gymnasium.make, "CartPole-v1", render_mode="rgb_array")]))
    assert isinstance(envs, vec_env.SubprocVecEnv)
    assert vec_env.VecVideoRecorder(envs, str(tmp_path), lambda _: False).frames_per_sec == 50


def test_seeds_go_to_reset_and_a_tuple_has_an_action_for_each_env(closing):
    def use(envs):
        envs.seed(3)
        return envs.reset(), envs.step(([1, 2], [3, 4]))

    assert_same(*(use(closing(kind([HalfPorted] * 2))) for kind in (SubprocVecEnv, Original)))


def test_a_reset_by_env_method_counts(closing):
    ours, theirs = (closing(kind([cartpole] * 2)) for kind in (SubprocVecEnv, Original))
    assert_same(ours.env_method("reset", seed=1), theirs.env_method("reset", seed=1))
    assert_same(ours.step(np.array([0, 1])), theirs.step(np.array([0, 1])))
