import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.support.compare import assert_same
from tests.support.envs import cartpole
from tests.support.processes import finish, start_script


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_cartpole_equals_gymnasiums_own(make_batch, mode):
    ours = make_batch([cartpole] * 4, mode)
    theirs = SyncVectorEnv([cartpole] * 4, autoreset_mode=AutoresetMode[mode.upper()])
    assert_same(ours.reset(seed=[1, 2, 3, 4]).obs, theirs.reset(seed=[1, 2, 3, 4])[0])
    endings = np.zeros(2)
    for actions in np.random.default_rng(0).integers(2, size=(100, 4)):
        step, expected = ours.step(actions), theirs.step(actions)
        assert_same(step[:4], expected[:4])
        assert_same(step.final_obs, tuple(expected[4].get("final_obs", [None] * 4)))
        endings += step.terminated.sum(), step.truncated.sum()
    assert endings.all()


class Curriculum(gymnasium.Wrapper):
    def get_mission(self):
        return self.unwrapped.mission.upper()

    def set_time_limit(self, steps):
        self.unwrapped.max_steps = steps


def test_minigrid_through_a_middle_wrapper(make_batch):
    def make():
        env = Curriculum(gymnasium.make("minigrid:MiniGrid-GoToDoor-5x5-v0"))
        return gymnasium.wrappers.RecordEpisodeStatistics(env)

    batch = make_batch([make] * 4)
    obs, _ = batch.reset(seed=0)
    missions = batch.get("mission")
    assert tuple(missions) == obs["mission"] and len(set(missions)) > 1
    assert batch.call("get_mission") == [mission.upper() for mission in missions]
    batch.broadcast("set_time_limit", 2)
    steps = [batch.step([0] * 4) for _ in range(2)]
    assert [step.truncated.all() for step in steps] == [False, True]
    assert steps[1].obs["image"].shape == (4, 7, 7, 3) and steps[1].obs["direction"].shape == (4,)
    assert steps[1].obs["mission"] == obs["mission"]


@pytest.mark.release
def test_importing_minigrid_in_the_script_is_enough(tmp_path):
    source = """
        import gymnasium, minigrid, remoteobj
        with remoteobj.AsyncBatch([lambda: gymnasium.make("MiniGrid-Empty-5x5-v0")] * 2) as batch:
            print(batch.reset().obs["image"].shape)
    """
    output, errors = finish(start_script(tmp_path, source))
    assert output.endswith("(2, 7, 7, 3)\n") and "Overriding" not in errors
