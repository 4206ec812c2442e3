"""Installing as a user would, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import remoteobj
from tests.support.docs import README, snippets
from tests.support.processes import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.timeout(600)]

NOT_SOURCE = shutil.ignore_patterns(".*", "build", "*.so", "__pycache__", "*.egg-info")


def run(*command, cwd, **options):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "source", ignore=NOT_SOURCE)


def make_sdist(source):
    run(sys.executable, "-m", "build", "--sdist", cwd=source)
    return source / "dist" / f"remoteobj_toolkit-{remoteobj.__version__}.tar.gz"


@pytest.mark.release
def test_the_source_distribution_is_whole_and_runs_its_tests(source, tmp_path):
    folders = "benchmarks", "docs", "examples", "remoteobj", "tests", "tools"
    wanted = {path for path in files_in(source) if path.parts[0] in (*folders, "Makefile")}
    shutil.unpack_archive(make_sdist(source), tmp_path / "unpacked", filter="data")
    (unpacked,) = (tmp_path / "unpacked").iterdir()
    assert wanted <= files_in(unpacked)
    chosen = "test_docstring_examples_run or test_the_readme or test_commands"
    assert " passed" in run(sys.executable, "-m", "pytest", "-q", "-k", chosen, cwd=unpacked)


@pytest.mark.release
@pytest.mark.parametrize("origin", ["sdist", "git"])
@pytest.mark.parametrize("has_compiler", [True, False])
def test_the_readmes_examples_run_once_installed(source, tmp_path, origin, has_compiler):
    if origin == "sdist":
        url = make_sdist(source).as_uri()
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for arguments in ["init"], ["add", "."], ["commit", "-m", "Test"]:
            run(*git, *arguments, cwd=source)
        url = f"git+file://localhost{source}"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python = tmp_path / "venv" / "bin" / "python"
    pip, env = (python, "-m", "pip"), os.environ | ({} if has_compiler else {"CC": "no-such-cc"})
    run(*pip, "wheel", "--no-deps", "--no-cache-dir", url, cwd=tmp_path, env=env)
    (wheel,) = tmp_path.glob("*.whl")
    *without_gymnasium, with_gymnasium = snippets(README)
    examples = "".join(without_gymnasium)

    run(*pip, "install", wheel, cwd=tmp_path)
    listed = run(*pip, "freeze", cwd=tmp_path).splitlines()
    assert [line[:5] for line in listed] == ["cloud", "numpy", "remot"]
    show = "import remoteobj; print(remoteobj.__file__)"
    where = run(python, "-c", examples + show, cwd=tmp_path)
    assert where.startswith(str(tmp_path / "venv")) and Path(where).with_name("py.typed").exists()

    run(*pip, "install", f"{wheel}[gymnasium]", cwd=tmp_path)
    show = "print(obs.shape, batch.stats())"
    shown = run(python, "-c", examples + with_gymnasium + show, cwd=tmp_path)
    assert shown.startswith("(8, 4)") and ("(compiled)" in shown) == has_compiler


def test_nothing_is_public_by_accident():
    public = {name for name in dir(remoteobj) if not name.startswith("_")} - {"compat"}
    assert public == set(remoteobj.__all__)
