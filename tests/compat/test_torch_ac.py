import subprocess
import sys
from types import SimpleNamespace

import gymnasium
import pytest

from remoteobj.compat.torch_ac import ParallelEnv
from tests.support.envs import Echo
from tests.support.objects import kill_self
from tests.support.processes import finish, start_script

pytestmark = pytest.mark.extended

TRAINING = """
    from functools import partial

    import gymnasium, numpy, torch, torch_ac
    from remoteobj.compat.torch_ac import ParallelEnv
    from tests.support.gymnasium_envs import HalfPorted
    from tests.support.compare import assert_same

    torch.set_num_threads(1)

    class Model(torch.nn.Linear, torch_ac.ACModel):
        def forward(self, obs):
            out = super().forward(obs)
            return torch.distributions.Categorical(logits=out[:, 1:]), out[:, 0]

    def make_envs():
        envs = [gymnasium.make("LunarLander-v3", max_episode_steps=25) for _ in range(4)]
        for seed, env in enumerate(envs):
            env.reset(seed=seed)  # Which pickling would lose.
        return envs

    def train(kind):
        torch_ac.algos.base.ParallelEnv = kind
        torch.manual_seed(0), numpy.random.seed(0)
        model = Model(8, 5)
        algo = torch_ac.PPOAlgo(make_envs(), model, num_frames_per_proc=32, recurrence=1)
        for _ in range(3):
            algo.update_parameters(algo.collect_experiences()[0])
        return model.weight.tolist()

    expected = train(original := torch_ac.utils.ParallelEnv)
    for options in {}, {"workers": 2, "use_caller": False}:
        print(train(partial(ParallelEnv, **options)) == expected)

    ours, theirs = ParallelEnv(make_envs()), original(make_envs())
    assert_same(ours.reset(), theirs.reset())
    for _ in range(30):
        obs, rewards, *rest = ours.step([0, 1, 2, 3])
        their_obs, their_rewards, *their_rest = theirs.step([0, 1, 2, 3])
        assert_same([obs, rest], [their_obs, their_rest])
        assert rewards == their_rewards

    ours, theirs = (kind([HalfPorted(), HalfPorted()]) for kind in (ParallelEnv, original))
    ours.reset(), theirs.reset()
    assert_same(*(list(envs.step(([1, 2], [3, 4]))) for envs in (ours, theirs)))
"""


@pytest.mark.timeout(180)
def test_ppo_learns_the_same_weights(tmp_path):
    """In a script, because the original sets the start method and never ends its workers."""
    assert finish(start_script(tmp_path, TRAINING), 170)[0].split() == ["True", "True"]


class Teacher(Echo):
    def __init__(self, *args):
        super().__init__(*args)
        self.curriculum = SimpleNamespace(level=0)

    def set_curriculum_parameters(self, data):
        self.curriculum = SimpleNamespace(level=data["level"])

    def get_mission(self):
        return f"{self.id} at {self.curriculum.level}"


@pytest.mark.parametrize("on_crash", ["raise", "restart"])
def test_curricula_and_missions(tmp_path, on_crash):
    instances = [gymnasium.Wrapper(Teacher(env, 9, tmp_path / str(env))) for env in range(2)]
    envs = ParallelEnv(instances, on_crash=on_crash)
    envs.broadcast_curriculum_parameters({"level": 2})
    envs.call("reset", seed=0)
    if on_crash == "restart":
        *_, truncated, infos = envs.step([0, kill_self])
        assert truncated == (False, True) and infos[1]["crashed"]
    assert envs.get_mission() == ["0 at 2", "1 at 2"] and envs.curriculum.level == 2
    assert envs.call("echo", value=1) == [1, 1]
    envs.close()
    assert (tmp_path / "1").exists() and (tmp_path / "0").exists() == (on_crash == "restart")
    with pytest.raises(TypeError, match="not factories"):
        ParallelEnv([Teacher])


@pytest.mark.parametrize("name", ["gymnasium", "sb3", "textworld", "tianshou", "torch_ac"])
def test_a_drop_in_imports_no_other_library(name):
    code = f"import sys, remoteobj.compat.{name}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    own = {"sb3": "stable_baselines3"}.get(name, name)
    assert not ({"stable_baselines3", "textworld", "tianshou", "torch_ac"} - {own}) & {*modules}
    assert ("torch" in modules) == (name in ("sb3", "tianshou"))
