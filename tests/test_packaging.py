"""Installing as a user would, outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import remoteobj
from tests.support.docs import README, snippets
from tests.support.processes import ROOT

pytestmark = pytest.mark.extended


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_readmes_examples_run_once_installed(tmp_path, origin, monkeypatch):
    monkeypatch.delenv("REMOTEOBJ_PURE_PYTHON", raising=False)
    if origin == "git":
        monkeypatch.setenv("CC", "no-such-compiler")
    source = tmp_path / "source"
    shutil.copytree(ROOT / "remoteobj", source / "remoteobj", ignore=shutil.ignore_patterns("*.so"))
    for name in "README.rst", "pyproject.toml", "setup.cfg", "setup.py":
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run(sys.executable, "-m", "build", cwd=source)
        (wheel,) = source.glob("dist/remoteobj_toolkit-*.whl")
        url = wheel.as_uri()
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for arguments in ["init"], ["add", "."], ["commit", "-m", "Test"]:
            run(*git, *arguments, cwd=source)
        url = f"git+file://localhost{source}"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python = tmp_path / "venv" / "bin" / "python"
    proxy_example, batch_example, _ = snippets(README)

    run(python, "-m", "pip", "install", f"remoteobj-toolkit @ {url}", cwd=tmp_path)
    listed = run(python, "-m", "pip", "freeze", cwd=tmp_path).splitlines()
    assert [line[:5] for line in listed] == ["cloud", "numpy", "remot"]
    where = run(
        python, "-c", proxy_example + "import remoteobj as r; print(r.__file__)", cwd=tmp_path
    )
    assert where.startswith(str(tmp_path / "venv")) and Path(where).with_name("py.typed").exists()

    run(python, "-m", "pip", "install", f"remoteobj-toolkit[gymnasium] @ {url}", cwd=tmp_path)
    shown = run(python, "-c", batch_example + "print(obs.shape, batch.stats())", cwd=tmp_path)
    assert shown.startswith("(8, 4)") and ("(compiled)" in shown) == (origin == "wheel")


def test_nothing_is_public_by_accident():
    public = {name for name in dir(remoteobj) if not name.startswith("_")} - {"compat"}
    assert public == set(remoteobj.__all__)
