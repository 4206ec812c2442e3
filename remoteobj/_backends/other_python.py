"""`ProcessBackend(python=...)`: finding another environment, and asking it what it is."""

import json
import marshal
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from remoteobj._backends.interpreter import Interpreter, our_files, this_interpreter
from remoteobj._inherit.imports import is_users

_OLDEST_PYTHON, _OLDEST_NUMPY = (3, 9), (1, 21)
_ANSWER_SECONDS = 8.0
_IN_A_FOLDER = "bin/python", "bin/python3", "Scripts/python.exe", "python.exe", "python", "python3"
# These tell of the caller's environment.
_CALLERS_VARIABLES = {
    *("PYTHONPATH", "PYTHONHOME", "PYTHONEXECUTABLE", "PYTHONPLATLIBDIR", "__PYVENV_LAUNCHER__"),
    *("PYTHON_GIL", "VIRTUAL_ENV", "CONDA_PREFIX"),
}
_OF_A_SHELL = "_", "SHLVL", "PWD", "OLDPWD"
# The others are unknown to some versions, or would hide the environment's packages.
_COMMON_FLAGS = re.compile(r"-(O+|B|b+|W.+)")
# Marshal's format may change with any version. For such values it has not, so far.
_SAMPLE = (None, True, -(2**70), 0.1, "é", b"\0", [{"a": (1,)}])
_MARK = "remoteobj:"

# Python 2 must be able to answer too. A shell gives up at the first line.
_QUESTION = """()
import sys
sys.path[:] = [folder for folder in sys.path if folder]
import json, marshal, os, platform, site
def ask():
{}
print("\\n{}" + json.dumps(ask()))
"""
_ABOUT_PYTHON = f"""
    found = dict(kind=platform.python_implementation(), version=list(sys.version_info[:3]))
    if sys.version_info >= {_OLDEST_PYTHON}:
        sample = marshal.loads(bytes.fromhex("{marshal.dumps(_SAMPLE).hex()}"))
        found.update(
            largest=sys.maxsize, prefix=sys.prefix, user_site=site.USER_SITE,
            executable=sys.executable, base=getattr(sys, "_base_executable", sys.executable),
            sample=marshal.dumps(sample).hex(), environ=dict(os.environ))
    return found
"""
_ABOUT_NUMPY = """
    import numpy
    return numpy.__version__
"""


class OtherPython:
    """`environ` is what the user adds to the workers' variables."""

    def __init__(self, path: Any, environ: Mapping[str, str]) -> None:
        self._environ, self._has_numpy = environ, False
        self._wrappers_environ: dict[str, str] = {}
        self._script_folder = _script_folder()
        self._executable, self._flags = _find_executable(path), list[str]()
        try:
            found = self._ask(_ABOUT_PYTHON, _ANSWER_SECONDS)
        except (OSError, RuntimeError) as error:
            raise ValueError(f"python={self._executable!r} is no working Python: {error}") from None
        self.version: tuple[int, ...] = tuple(found["version"])
        self._check(found)
        self._executable, self._base = found["executable"], found["base"]
        self._prefix = found["prefix"]
        # The path may be that of a script which sets variables, and then runs the real one.
        added = found["environ"].items() - self._own_environ(os.environ).items()
        self._wrappers_environ = {name: text for name, text in added if name not in _OF_A_SHELL}
        self._flags = list(filter(_COMMON_FLAGS.fullmatch, this_interpreter().flags))
        # A conda environment of the same version would see what `pip install --user` gave us.
        if found["user_site"] in sys.path and self._prefix != sys.prefix:
            self._flags.append("-s")

    def _check(self, found: dict[str, Any]) -> None:
        name = f"python={self._executable!r} is {found['kind']} {_dotted(self.version)}"
        if found["kind"] != "CPython" or self.version < _OLDEST_PYTHON:
            raise ValueError(f"{name}, and workers need CPython {_dotted(_OLDEST_PYTHON)} or later")
        with suppress(ValueError, EOFError):
            sample = marshal.loads(bytes.fromhex(found["sample"]))
            if sample == _SAMPLE and found["largest"] == sys.maxsize:
                return
        raise ValueError(f"{name}, whose word size or marshal format is not that of this Python")

    def check_numpy(self, seconds: float) -> None:
        if self._has_numpy:
            return
        need = f"a batch needs NumPy {_dotted(_OLDEST_NUMPY)} or later in {self._prefix}"
        remedy = f"Run: {self._executable} -m pip install --upgrade numpy"
        try:
            version = self._ask(_ABOUT_NUMPY, seconds)
        except RuntimeError as error:
            raise ImportError(f"{need}, and importing it failed: {error}. {remedy}") from None
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_NUMPY:
            raise ImportError(f"{need}, which has {version}. {remedy}")
        self._has_numpy = True

    def interpreter(self) -> Interpreter:
        folders = [self._script_folder]
        return Interpreter(self._executable, self._base, self._flags, folders, True, our_files())

    def activate(self, environ: dict[str, str]) -> dict[str, str]:
        """The workers' variables, as if the environment had been activated."""
        environ = self._own_environ(environ)
        inside = [os.path.join(self._prefix, name) for name in ("Scripts", "Library/bin")]
        folders = [os.path.dirname(self._executable), *filter(os.path.isdir, inside)]
        environ["PATH"] = os.pathsep.join([*folders, environ.get("PATH", os.defpath)])
        for name, sign in ("VIRTUAL_ENV", "pyvenv.cfg"), ("CONDA_PREFIX", "conda-meta"):
            if os.path.exists(os.path.join(self._prefix, sign)):
                environ.setdefault(name, self._prefix)
        return environ

    def _own_environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        kept = {name: text for name, text in environ.items() if name not in _CALLERS_VARIABLES}
        return {**kept, **self._environ, **self._wrappers_environ}

    def _ask(self, question: str, seconds: float) -> Any:
        """Raises RuntimeError, with what it said instead."""
        with subprocess.Popen(
            [self._executable, *self._flags, "-c", _QUESTION.format(question, _MARK)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._own_environ(os.environ),
            start_new_session=True,
        ) as process:
            try:
                output, _ = process.communicate(timeout=min(seconds, 1e6))
            except subprocess.TimeoutExpired:
                raise RuntimeError(f"it did not answer within {seconds:g} s") from None
            finally:
                if process.returncode is None:  # Unreaped, so the id is still its own.
                    _kill_with_children(process)
        lines = output.decode(errors="replace").strip().splitlines()
        for line in lines:
            if line.startswith(_MARK):
                return json.loads(line.removeprefix(_MARK))
        said = " ".join(" ".join(lines).split())[-400:]
        raise RuntimeError(said or f"its exit code was {process.returncode}")


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGKILL)


def _find_executable(given: Any) -> str:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise TypeError(f"python must be the path of a Python or of its environment, not {given!r}")
    path = os.path.expanduser(os.fsdecode(given))
    if not os.path.exists(path):
        path = shutil.which(path) or path
    path = os.path.abspath(path)  # Links stay, for a virtual environment's Python is one.
    if not os.path.exists(path):
        raise FileNotFoundError(f"python={os.fspath(given)!r} does not exist: there is no {path}")
    if not os.path.isdir(path):
        return path
    for name in _IN_A_FOLDER:
        if os.path.isfile(found := os.path.join(path, *name.split("/"))):
            return found
    raise ValueError(f"python={path!r} is no virtualenv or conda environment: it has no bin/python")


def _script_folder() -> str:
    """Or the working folder, if there is no script or it is an installed one, such as pytest."""
    main = vars(sys.modules["__main__"])
    if not (given := main.get("__file__")) or not is_users(str(file := Path(given).resolve())):
        return os.getcwd()
    packages = getattr(main.get("__spec__"), "name", "").count(".")  # Above it, under `-m`.
    return str(file.parents[packages])


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
