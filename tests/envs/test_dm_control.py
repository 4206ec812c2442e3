"""dm_env's API, on real dm_control envs."""

import numpy as np
import pytest

from tests.support.compare import assert_same

pytestmark = pytest.mark.extended


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")


def cartpole(seed=None):
    from dm_control import suite

    return suite.load("cartpole", "swingup", task_kwargs={"random": seed, "time_limit": 0.03})


@pytest.mark.parametrize("api", [None, "dm_env"])
def test_a_batch_matches_the_envs_themselves(make_batch, api):
    batch = make_batch([cartpole] * 2, True, api=api)
    twins, steps = [cartpole(4), cartpole(5)], [batch.reset(seed=[4, 5])]
    expected = [[twin.reset() for twin in twins]]
    for time in range(5):
        actions = np.array([[0.1], [-0.2]]) * time
        steps.append(batch.step(actions))
        expected.append([twin.step(action) for twin, action in zip(twins, actions, strict=True)])
    for step, own in zip(steps, expected, strict=True):
        for name in "position", "velocity":
            assert_same(step.obs[name], np.stack([each.observation[name] for each in own]))
    for step, own in zip(steps[1:], expected[1:], strict=True):
        assert step.rewards.tolist() == [each.reward or 0 for each in own]
        assert step.truncated.tolist() == [each.last() for each in own]
        assert step.was_reset.tolist() == [each.first() for each in own]
        assert not step.terminated.any()
    assert steps[3].truncated.all()
