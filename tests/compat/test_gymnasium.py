import copy
import multiprocessing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    ResetNeeded,
)
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as wrappers

from remoteobj.compat.gymnasium import AsyncVectorEnv, ChildEnv
from tests.support.compare import assert_same
from tests.support.envs import ACTION, Scripted, cartpole, echoes
from tests.support.gymnasium_envs import (
    BOX,
    LOOSE_OBSERVATIONS,
    Constant,
    Samples,
    counted_cartpole,
)
from tests.support.objects import kill_self


@pytest.mark.parametrize("mode", AutoresetMode)
def test_step_for_step(closing, backend, mode, may_fork):
    env_fns = [counted_cartpole] * 3
    ours = closing(AsyncVectorEnv(env_fns, autoreset_mode=mode, workers=2, backend=backend()))
    original = gymnasium.vector.AsyncVectorEnv if may_fork else gymnasium.vector.SyncVectorEnv
    theirs = closing(original(env_fns, autoreset_mode=mode))
    assert isinstance(ours, VectorEnv) and ours.metadata["autoreset_mode"] is mode
    for name in "metadata", "num_envs", "observation_space", "action_space", "render_mode":
        assert getattr(ours, name) == getattr(theirs, name)
    assert_same(ours.reset(seed=7), theirs.reset(seed=7))
    assert ours.np_random_seed == theirs.np_random_seed == (7, 8, 9)
    endings = 0
    for time, actions in enumerate(np.random.default_rng(0).integers(2, size=(80, 3))):
        assert_same(ours.step(actions), expected := theirs.step(actions))
        mask = expected[2] | expected[3]
        endings += mask.sum()
        if mask.any() and (mode is AutoresetMode.DISABLED or time % 2):
            assert_same(*(each.reset(options={"reset_mask": mask}) for each in (ours, theirs)))
    assert endings > 5


SPACES = [
    BOX,
    spaces.Box(0, 9, (), np.int8),
    spaces.Discrete(3, start=1),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary([2, 2]),
    spaces.Text(5),
    spaces.Tuple([BOX, spaces.Discrete(2)]),
    spaces.Dict(box=BOX, more=spaces.Dict(text=spaces.Text(3))),
    spaces.Sequence(BOX),
    spaces.Sequence(BOX, stack=True),
    spaces.Graph(BOX, spaces.Discrete(2)),
    spaces.OneOf([BOX, spaces.Discrete(2)]),
]


@pytest.mark.matrix
@pytest.mark.posix
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_every_standard_space(closing, space):
    env_fns = [lambda: Samples(copy.deepcopy(space))] * 2
    ours, theirs = closing(AsyncVectorEnv(env_fns)), SyncVectorEnv(env_fns)
    assert_same(ours.reset(seed=1), theirs.reset(seed=1))
    theirs.action_space.seed(0)
    for _ in range(3):
        actions = theirs.action_space.sample()
        assert_same(ours.step(actions), theirs.step(actions))
    options = {"reset_mask": np.array([False, True])}
    assert_same(*(each.reset(seed=3, options=dict(options)) for each in (ours, theirs)))


def test_observations_take_the_dtype_of_their_space(closing):
    envs = closing(AsyncVectorEnv([partial(Samples, BOX)] * 2))
    envs.reset()
    assert_same(envs.step(np.ones((2, 2)))[0], np.ones((2, 2), np.float32))


def test_minigrid_missions_with_shared_memory(closing):
    env_fns = [lambda: gymnasium.make("minigrid:MiniGrid-GoToDoor-5x5-v0")] * 3
    ours, theirs = closing(AsyncVectorEnv(env_fns, shared_memory=True)), SyncVectorEnv(env_fns)
    assert_same(ours.reset(seed=0), theirs.reset(seed=0))
    assert_same(ours.step([0, 1, 2]), theirs.step([0, 1, 2]))


def test_infos_of_mixed_types_are_not_cut(closing):
    class Informs(Scripted):
        action_space = spaces.Discrete(2)

        def step(self, action):
            infos = (
                {"n": 1, "odd": 1, "ragged": np.ones(1)},
                {"n": 0.5, "odd": None, "ragged": np.ones(2)},
            )
            return 0, 0, False, False, infos[action]

    envs = closing(AsyncVectorEnv([partial(Informs, spaces.Discrete(2))] * 2))
    envs.reset(options={"obs": 0})
    infos = envs.step([0, 1])[4]
    assert infos["n"].tolist() == [1, 0.5] and infos["odd"].tolist() == [1, None]
    assert [len(array) for array in infos["ragged"]] == [1, 2]


def test_vector_wrappers(closing):
    def wrap(envs):
        envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))
        # In Gymnasium 1.1.0, DictInfoToList fails on the statistics of any vector env.
        outer = (
            gymnasium.vector.VectorWrapper
            if gymnasium.__version__ == "1.1.0"
            else wrappers.DictInfoToList
        )
        return outer(wrappers.RecordEpisodeStatistics(envs))

    ours, theirs = (
        closing(wrap(AsyncVectorEnv([cartpole] * 2))),
        wrap(SyncVectorEnv([cartpole] * 2)),
    )
    assert data_equivalence(ours.reset(seed=0), theirs.reset(seed=0))
    for _ in range(40):
        assert_same(ours.step(np.ones(2, int))[:4], theirs.step(np.ones(2, int))[:4])
    assert list(ours.env.return_queue) == list(theirs.env.return_queue) != []


def test_calls_attributes_and_rendering(closing):
    env_fns = [partial(gymnasium.make, "CartPole-v1", render_mode="rgb_array")] * 2
    ours, theirs = closing(AsyncVectorEnv(env_fns)), SyncVectorEnv(env_fns)
    for envs in ours, theirs:
        envs.reset(seed=0)
        envs.set_attr("gravity", [1.0, 2.0])
        envs.set_attr("new", "both")
    assert_same(ours.render(), theirs.render())
    assert ours.get_attr("gravity") == ours.call("gravity") == (1, 2)
    assert ours.get_attr("new") == ("both", "both")
    assert_same(ours.step([0, 0]), theirs.step([0, 0]))


def test_the_async_pairs_and_their_errors(closing, tmp_path):
    envs = closing(AsyncVectorEnv(echoes(1, 9), autoreset_mode="Disabled"))
    for wait in envs.reset_wait, envs.step_wait, envs.call_wait:
        with pytest.raises(NoAsyncCallError):
            wait()
    envs.reset_async()
    for refused in envs.reset_async, lambda: envs.step([0, 0]), lambda: envs.set_attr("a", 1):
        with pytest.raises(AlreadyPendingCallError):
            refused()
    envs.reset_wait()
    envs.call_async("wait_for", tmp_path / "go", "late")
    with pytest.raises(multiprocessing.TimeoutError):
        envs.call_wait(timeout=0.05)
    (tmp_path / "go").touch()
    assert envs.call("echo", "own") == ("own", "own")
    envs.step_async([4, 5])
    assert envs.step_wait(timeout=30)[0][:, ACTION].tolist() == [4, 5]
    for misuse, error in [
        (lambda: envs.step([0, 0]), ResetNeeded),
        (lambda: envs.call("step", 0), ValueError),
        (lambda: envs.set_attr("level", [1]), ValueError),
        (lambda: envs.reset(options={"reset_mask": [True, True]}), TypeError),
        (lambda: envs.reset(options={"reset_mask": np.zeros(2, bool)}), ValueError),
    ]:
        with pytest.raises(error):
            misuse()
    envs.close()
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


@pytest.mark.posix
def test_constructor_checks(closing):
    different = [partial(Samples, BOX), partial(Samples, spaces.Box(0, 2, (2,)))]
    with pytest.raises(RuntimeError, match="observation spaces differ"):
        AsyncVectorEnv(different)
    with pytest.raises(RuntimeError, match="same action space"):
        AsyncVectorEnv(different, observation_mode="different")
    with pytest.raises(ValueError, match="pipe protocol"):
        AsyncVectorEnv([cartpole], worker=print)
    envs = closing(AsyncVectorEnv([cartpole] * 2, observation_mode="different", context="fork"))
    assert envs.reset()[0] in envs.observation_space


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_crash_is_a_truncation(closing, mode):
    envs = closing(AsyncVectorEnv(echoes(9, 9), autoreset_mode=mode, on_crash="restart"))
    envs.reset()
    _, _, _, truncated, infos = envs.step([0, kill_self])
    assert truncated.tolist() == infos["crashed"].tolist() == [False, True]


@pytest.mark.smoke
@pytest.mark.filterwarnings("ignore:.*(infinity|not having a spec)")
def test_child_env(closing, backend):
    make = partial(gymnasium.make, "CartPole-v1", render_mode="rgb_array")
    env, twin = closing(ChildEnv(make, backend=backend())), make()
    check_env(env)
    assert_same(env.reset(seed=3), twin.reset(seed=3))
    for each in env, twin:
        each.set_wrapper_attr("x_threshold", 0.0)
    assert env.has_wrapper_attr("gravity") and env.get_wrapper_attr("gravity") == 9.8
    assert_same(env.step(1), twin.step(1))
    with pytest.raises(ResetNeeded):
        env.step(1)


def test_a_child_envs_methods_run_in_the_child(closing):
    env = closing(ChildEnv(echoes()[0]))
    env.get_wrapper_attr("set_level")(3)
    assert env.proxy.get_sync("level") == 3


@pytest.mark.matrix
@pytest.mark.posix
@pytest.mark.parametrize(("space", "observations"), LOOSE_OBSERVATIONS)
def test_observations_that_only_roughly_fit_their_space(closing, space, observations):
    def exercise(envs):
        first = envs.reset(options={"reset_mask": np.array([False, True])})
        return first, envs.reset(), envs.step([0, 0])

    env_fns = [partial(Constant, space, obs) for obs in observations]
    kinds = AsyncVectorEnv, gymnasium.vector.AsyncVectorEnv
    assert_same(*(exercise(closing(kind(env_fns))) for kind in kinds))


def test_global_seeding_in_a_factory_is_left_alone(closing):
    def make(rank):
        np.random.seed(rank)
        env = cartpole()
        env.draw = lambda: np.random.randint(5000)
        return env

    envs = closing(AsyncVectorEnv([partial(make, 1), partial(make, 2)], max_concurrency=1))
    envs.reset(seed=0)
    assert envs.call(name="draw") == tuple(np.random.RandomState(n).randint(5000) for n in (1, 2))
