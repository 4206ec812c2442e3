"""The other Python environments, which the Makefile knows how to make."""

import functools
import subprocess

from tests.support.processes import ROOT


@functools.cache
def environment(name):
    folder = f".venv-others/{name}"
    # The lock keeps tests that run side by side from making it twice.
    subprocess.run(["flock", "Makefile", "make", "-s", f"{folder}/.made"], cwd=ROOT, check=True)
    return ROOT / folder
