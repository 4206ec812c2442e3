"""A training run that is killed and resumed ends with the weights of one that never was."""

import os
import pickle
import random
import signal
import subprocess
import sys

import pytest

from tests.episodes.train import SETTING_STEPS, STEPS
from tests.support.processes import ROOT


def train(task, layout, path, fatal_step=-1):
    command = [sys.executable, "-m", "tests.episodes.train", task, layout, path, str(fatal_step)]
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == (0 if fatal_step < 0 else -signal.SIGKILL), process.stderr
    return pickle.loads(path.read_bytes())


@pytest.mark.posix
@pytest.mark.timeout(180)
@pytest.mark.parametrize("task", ["textworld", pytest.param("hopper", marks=pytest.mark.extended)])
def test_the_final_weights_are_the_same(task, games, tmp_path):
    _, expected_weights, _, expected_episodes, _ = train(task, "sync", tmp_path / "whole")

    dice = random.Random(task)
    soon_after_a_setting = dice.choice(SETTING_STEPS[:2]) + dice.randint(1, 4)
    path = tmp_path / "killed"
    *_, state = train(task, "each", path, soon_after_a_setting)
    places = [place for env in state["envs"] for place, _ in env["episode"]["settings"]]
    assert any(places), "no running episode has a setting among its steps"
    steps, weights, _, episodes, _ = train(task, "caller", path)

    assert steps == STEPS and len(episodes) > 3 and expected_weights.any()
    assert episodes == expected_episodes
    assert weights.tobytes() == expected_weights.tobytes()
