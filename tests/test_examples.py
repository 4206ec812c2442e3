import re
import subprocess
import sys

import pytest

from tests.support.environments import environment
from tests.support.processes import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.timeout(400)]


def run(folder, name, *arguments):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def numbers(result, pattern):
    assert result.returncode == 0, result.stderr
    assert "100%|" in result.stderr, "no progress was shown"
    return [float(number) for number in re.search(pattern, result.stdout).groups()]


def is_png(path):
    return path.read_bytes().startswith(b"\x89PNG")


def test_the_async_rollout(tmp_path):
    assert numbers(run(tmp_path, "async_rollout"), r"of (\d+) episodes with the stand-in") == [12]


@pytest.mark.release
def test_the_curriculum_rises(tmp_path):
    level, success = numbers(run(tmp_path, "minigrid_curriculum"), r"level (\d) with (\d+)%")
    assert level == 4 and success >= 80 and is_png(tmp_path / "curriculum.png")


@pytest.mark.release
def test_ppo_improves(tmp_path):
    before, after = numbers(run(tmp_path, "sb3_ppo"), r"(\d+) before, (\d+) after")
    assert after > 3 * before


@pytest.mark.release
def test_ppo_improves_on_old_gym(tmp_path):
    result = run(tmp_path, "old_gym_ppo", environment("old-gym"))
    before, after = numbers(result, r"(\d+) before, (\d+) after")
    assert after > 3 * before


def test_seeking_beats_wandering(tmp_path):
    wandering, seeking = numbers(run(tmp_path, "multi_agent_rollout"), r"(-\d+) \w+, (-\d+)")
    assert seeking > wandering + 20


def test_the_model_serves_predictions(tmp_path):
    result = run(tmp_path, "model_server")
    assert numbers(result, r"(\d+)% accuracy")[0] >= 90
    assert re.match(r"streamed: The( \S+){15}\n.*too long: True\n.*loaded: True", result.stdout)


@pytest.mark.release
def test_the_search_solves_what_the_random_agent_does_not(tmp_path):
    pattern = r"(?s)won (\d+) of.*solved in (\d+) moves.*s by snapshots.*s by replay"
    assert numbers(run(tmp_path, "tree_search"), pattern) == [0, 20]


def test_only_the_bad_programs_fail_their_check(tmp_path):
    pattern = r"passed +(\d+)\nwrong +(\d+)\nraised +(\d+)\nhung +(\d+)\ncrashed +(\d+)"
    assert numbers(run(tmp_path, "check_generated_code"), pattern) == [700, 185, 100, 8, 7]


def test_the_shell_search_finds_the_shortest_way(tmp_path):
    result = run(tmp_path, "shell_search")
    assert "solved in 4 commands" in result.stdout and not any(tmp_path.iterdir()), result.stderr


def test_the_rollouts_of_a_group_have_advantages(tmp_path):
    result = run(tmp_path, "grouped_rollouts")
    assert numbers(result, r"restarts\n +0 +(\d+)")[0] > 0
    groups = [[*map(float, row.split())] for row in re.findall(r"\[(.*)\]", result.stdout)]
    assert len(groups) == 12 and any(map(any, groups))
    assert all(abs(sum(group)) < 0.05 for group in groups)
