import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT


def tune(*arguments):
    command = [sys.executable, "-m", "remoteobj", "tune", "--seconds", "0.05", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "minigrid:MiniGrid-Empty-5x5-v0",
        "tests.support.envs:cartpole",
        "mpe2.simple_v3:parallel_env",
    ],
)
def test_it_recommends_the_fastest_row(env):
    result = tune(env, "-n", "3")
    assert result.returncode == 0, result.stderr
    rows = dict(re.findall(r"^(\w+\(.*\)) +[\d,]+ +([\d.]+)x$", result.stdout, re.MULTILINE))
    assert {"SyncBatch(env_fns)", "AsyncBatch(env_fns, workers=3)"} < rows.keys()
    assert "AsyncBatch(env_fns, workers=1, use_caller=True)" in rows
    best = result.stdout.split("remoteobj.")[-1].strip()
    assert re.search(r"cores \((compiled|pure Python)\)", result.stdout)
    assert float(rows[best]) == max(map(float, rows.values())) and "#" * 30 in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["NoSuchEnv-v0"], "cannot find"),
        (["tests.support.envs:nothing"], "cannot find"),
        (["tests.support.envs:OldGym"], "needs an action_space"),
        (["CartPole-v1", "-n", "0"], "above 0"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    result = tune(*arguments)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
