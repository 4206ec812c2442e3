"""The program behind `make demo`."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.timeout(400)]

DEMO = [sys.executable, ROOT / "examples" / "train_text_agent.py"]


def run(folder, *arguments):
    return subprocess.run([*DEMO, *arguments], cwd=folder, capture_output=True, text=True)


def stop_in_training(folder, arguments, stop_signal):
    """Signal all of a run's process group once it has taken steps. Return its output and step."""
    with subprocess.Popen(
        [*DEMO, *arguments],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            for line in process.stderr:
                if "level=" in line:  # The progress bar has this after the first step.
                    os.killpg(process.pid, stop_signal)
                    break
            output, errors = process.communicate()
        finally:
            process.kill()
    assert process.returncode == 1 and "Run the same command to resume" in errors, errors
    assert "Traceback" not in errors
    return output, int(re.search(r"Saved at step (\d+)", output)[1])


@pytest.mark.release
@pytest.mark.timeout(1200)
def test_the_agent_wins_games_that_it_has_never_seen(tmp_path):
    result = run(tmp_path)
    assert result.returncode == 0, result.stderr
    trained, random = re.search(r"all \d+ games +(\d+)% +(\d+)%", result.stdout).groups()
    assert int(trained) >= 80 and int(random) <= 20


def test_a_run_that_is_stopped_twice_ends_as_one_that_never_was(tmp_path, games):
    arguments = [*games, "--envs", "2", "--max-steps", "7"]
    endless = [*arguments, "--steps", "1000000"]  # So that it cannot finish before the signal.
    _, first_stop = stop_in_training(tmp_path, endless, signal.SIGINT)
    output, second_stop = stop_in_training(tmp_path, endless, signal.SIGTERM)
    assert f"Resuming from step {first_stop}." in output and second_stop > first_stop > 0

    refused = run(tmp_path, *endless, "--seed", "1")
    assert refused.returncode == 1 and "an unfinished run with seed=0" in refused.stderr

    arguments += ["--steps", str(second_stop + 120)]
    resumed = run(tmp_path, *arguments)
    assert resumed.returncode == 0, resumed.stderr
    resumed_plot = (tmp_path / "learning_curve.png").read_bytes()

    # A finished run leaves no checkpoint, so this one starts from the beginning.
    whole = run(tmp_path, *arguments)
    assert "100%|" in whole.stderr and "win rate on unseen games" in whole.stdout
    assert resumed.stdout == f"Resuming from step {second_stop}.\n{whole.stdout}"
    assert resumed_plot == (tmp_path / "learning_curve.png").read_bytes()


def test_games_that_cannot_be_used_are_refused(tmp_path, games):
    missing = run(tmp_path, "missing.z8")
    assert missing.returncode == 2 and "missing.z8 must be a game" in missing.stderr
    too_few = run(tmp_path, games[0], games[1], games[0])
    assert too_few.returncode == 2 and "at least three different games" in too_few.stderr
