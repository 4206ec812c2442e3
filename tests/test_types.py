import json
import re
import subprocess
import sys

import pytest

import remoteobj
from tests.support.processes import ROOT, run_script

pytestmark = [pytest.mark.extended, pytest.mark.timeout(180)]

PROGRAM = (ROOT / "tests" / "support" / "typed_program.py").read_text()
MISTAKES = [
    "ChildProxy(Model).live.predict(5)",
    "ChildProxy(Model, on_crash='again')",
    "AsyncBatch([Model]).last.rewards.lower()",
    "AsyncBatch([Model]).envs[0].step()",
    "remoteobj.Batch",
]
# Ray leads on to torch and much else, which mypy takes minutes to read.
MYPY_CONFIG = f"""
[mypy]
strict = True
follow_imports = silent
mypy_path = {ROOT}

[mypy-ray.*]
follow_imports = skip
"""


@pytest.mark.parametrize(
    "checker",
    [
        pytest.param(["mypy"], marks=pytest.mark.release),
        ["pyright", "--pythonpath", sys.executable],
    ],
    ids=str,
)
def test_a_checker_finds_the_mistakes_and_nothing_else(tmp_path, checker, monkeypatch):
    (tmp_path / "script.py").write_text(PROGRAM + "\n".join(MISTAKES))
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    # Or pyright would ask a server for its latest version.
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")
    command = [sys.executable, "-m", *checker, "script.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    first = PROGRAM.count("\n") + 1
    lines = {int(line) for line in re.findall(r"script.py:(\d+).* error:", output)}
    assert lines == set(range(first, first + len(MISTAKES))), output


def test_what_they_accept_runs(tmp_path):
    assert run_script(tmp_path, PROGRAM) == f"{remoteobj.__version__}\n"
