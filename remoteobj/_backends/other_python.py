"""Supports `ProcessBackend(python=...)`, which runs workers in another Python environment.

The user gives only a path. This module finds the executable there, and runs a short program in it
(a *probe*) to learn its version and folders. So an unsuitable Python is refused at once, with a
clear error. The answers also say how to start workers as if the environment had been activated.
"""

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

_OLDEST_PYTHON = (3, 9)
_OLDEST_NUMPY = (1, 21)
_ANSWER_SECONDS = 8.0
_LONGEST_TIMEOUT_SECONDS = 1e6  # `subprocess` cannot take an infinite timeout.
_MOST_QUOTED_CHARACTERS = 400  # How much of a failed probe's output goes into the error.

# Where an environment's folder may have its executable.
_EXECUTABLES = "bin/python", "bin/python3", "Scripts/python.exe", "python.exe", "python", "python3"
# These variables describe the caller's environment, and would mislead another Python.
_CALLERS_VARIABLES = {
    "CONDA_PREFIX",
    "PYTHONEXECUTABLE",
    "PYTHONHOME",
    "PYTHONPATH",
    "PYTHONPLATLIBDIR",
    "PYTHON_GIL",
    "VIRTUAL_ENV",
    "__PYVENV_LAUNCHER__",
}
_SHELL_VARIABLES = "_", "SHLVL", "PWD", "OLDPWD"  # Every shell sets these for itself.
# The variable that activation sets, and the file by which that kind of environment is known.
_ACTIVATION_VARIABLES = {"VIRTUAL_ENV": "pyvenv.cfg", "CONDA_PREFIX": "conda-meta"}
# The caller's flags that are passed on. Other flags are unknown to some versions of Python, or
# would hide the environment's packages.
_COMMON_FLAGS = re.compile(r"-(O+|B|b+|W.+)")
# Marshal's format may change with any version. For values like these it has not changed so far,
# and the probe checks that by sending this sample there and back.
_SAMPLE = (None, True, -(2**70), 0.1, "é", b"\0", [{"a": (1,)}])
_ANSWER_PREFIX = "remoteobj:"  # Tells the answer from whatever else the Python prints.

# The probe, to be filled in with the body of `ask` and with the prefix. Python 2 must be able to
# run it too. The first line is a syntax error to a shell, which therefore runs none of the rest.
_PROBE = """()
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
    """The Python at `path`, checked to be able to run workers.

    `environ` has the variables that the user adds for the workers.
    """

    def __init__(self, path: Any, environ: Mapping[str, str]) -> None:
        self._users_environ = environ
        self._script_folder = _script_folder()
        self._has_numpy = False
        # The first probe runs with these three, and its answer then corrects them.
        self._executable = _find_executable(path)
        self._flags: list[str] = []
        self._wrappers_environ: dict[str, str] = {}
        try:
            found = self._probe(_ABOUT_PYTHON, _ANSWER_SECONDS)
        except (OSError, RuntimeError) as error:
            raise ValueError(f"python={self._executable!r} is no working Python: {error}") from None
        self.version: tuple[int, ...] = tuple(found["version"])
        self._check_compatible(found)
        self._executable = found["executable"]
        self._base_executable = found["base"]
        self._prefix = found["prefix"]
        # The path may be that of a wrapper script, which sets variables and then runs Python.
        added = found["environ"].items() - self._adapt_environ(os.environ).items()
        self._wrappers_environ = {
            name: value for name, value in added if name not in _SHELL_VARIABLES
        }
        self._flags = [flag for flag in this_interpreter().flags if _COMMON_FLAGS.fullmatch(flag)]
        # A conda environment of the same version would see what `pip install --user` gave us.
        if found["user_site"] in sys.path and self._prefix != sys.prefix:
            self._flags.append("-s")

    def _check_compatible(self, found: dict[str, Any]) -> None:
        name = f"python={self._executable!r} is {found['kind']} {_dotted(self.version)}"
        if found["kind"] != "CPython" or self.version < _OLDEST_PYTHON:
            raise ValueError(f"{name}, and workers need CPython {_dotted(_OLDEST_PYTHON)} or later")
        with suppress(ValueError, EOFError):
            sample = marshal.loads(bytes.fromhex(found["sample"]))
            if sample == _SAMPLE and found["largest"] == sys.maxsize:
                return
        raise ValueError(f"{name}, whose word size or marshal format is not that of this Python")

    def check_numpy(self, seconds: float) -> None:
        """Raise ImportError unless this Python can import a recent enough NumPy in `seconds`."""
        if self._has_numpy:
            return
        need = f"a batch needs NumPy {_dotted(_OLDEST_NUMPY)} or later in {self._prefix}"
        remedy = f"Run: {self._executable} -m pip install --upgrade numpy"
        try:
            version = self._probe(_ABOUT_NUMPY, seconds)
        except RuntimeError as error:
            raise ImportError(f"{need}, and importing it failed: {error}. {remedy}") from None
        major_and_minor = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
        if major_and_minor < _OLDEST_NUMPY:
            raise ImportError(f"{need}, which has {version}. {remedy}")
        self._has_numpy = True

    def interpreter(self) -> Interpreter:
        """How to start this Python, with its own packages and the folder of the caller's script."""
        return Interpreter(
            executable=self._executable,
            base_executable=self._base_executable,
            flags=self._flags,
            folders=[self._script_folder],
            keeps_own_path=True,
            files=our_files(),
        )

    def activate(self, environ: dict[str, str]) -> dict[str, str]:
        """Return `environ` as it would be if the environment had been activated."""
        environ = self._adapt_environ(environ)
        folders = [os.path.dirname(self._executable)]
        for name in "Scripts", "Library/bin":  # On Windows, programs and libraries are in these.
            folder = os.path.join(self._prefix, name)
            if os.path.isdir(folder):
                folders.append(folder)
        environ["PATH"] = os.pathsep.join([*folders, environ.get("PATH", os.defpath)])
        for variable, file in _ACTIVATION_VARIABLES.items():
            if os.path.exists(os.path.join(self._prefix, file)):
                environ.setdefault(variable, self._prefix)
        return environ

    def _adapt_environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Drop the variables of the caller's environment, and add the user's and the wrapper's."""
        kept = {name: value for name, value in environ.items() if name not in _CALLERS_VARIABLES}
        return {**kept, **self._users_environ, **self._wrappers_environ}

    def _probe(self, body: str, seconds: float) -> Any:
        """Run `body` as a function in this Python, and return its result.

        If there is no result, raise RuntimeError with what the Python printed instead.
        """
        with subprocess.Popen(
            [self._executable, *self._flags, "-c", _PROBE.format(body, _ANSWER_PREFIX)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._adapt_environ(os.environ),
            start_new_session=True,
        ) as process:
            try:
                output, _ = process.communicate(timeout=min(seconds, _LONGEST_TIMEOUT_SECONDS))
            except subprocess.TimeoutExpired:
                raise RuntimeError(f"it did not answer within {seconds:g} s") from None
            finally:
                if process.returncode is None:  # It is not reaped, so its pid cannot be reused yet.
                    _kill_with_children(process)
        text = output.decode(errors="replace")
        for line in text.strip().splitlines():
            if line.startswith(_ANSWER_PREFIX):
                return json.loads(line.removeprefix(_ANSWER_PREFIX))
        printed = " ".join(text.split())[-_MOST_QUOTED_CHARACTERS:]
        raise RuntimeError(printed or f"its exit code was {process.returncode}")


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGKILL)


def _find_executable(given: Any) -> str:
    """`given` is the path of an executable or of an environment, or the name of a command."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise TypeError(f"python must be the path of a Python or of its environment, not {given!r}")
    path = os.path.expanduser(os.fsdecode(given))
    if not os.path.exists(path):
        path = shutil.which(path) or path
    # Links are not resolved, because a virtual environment's Python is a link to its base.
    path = os.path.abspath(path)
    if not os.path.exists(path):
        raise FileNotFoundError(f"python={os.fspath(given)!r} does not exist: there is no {path}")
    if not os.path.isdir(path):
        return path
    for name in _EXECUTABLES:
        executable = os.path.join(path, *name.split("/"))
        if os.path.isfile(executable):
            return executable
    raise ValueError(f"python={path!r} is no virtualenv or conda environment: it has no bin/python")


def _script_folder() -> str:
    """The folder from which the caller's script imports the user's own modules.

    That is the working folder if there is no script, or if the script is installed, as pytest is.
    """
    main = vars(sys.modules["__main__"])
    if not main.get("__file__"):
        return os.getcwd()
    script = Path(main["__file__"]).resolve()
    if not is_users(str(script)):
        return os.getcwd()
    # Under `python -m package.module`, imports start from the folder above the packages.
    enclosing_packages = getattr(main.get("__spec__"), "name", "").count(".")
    return str(script.parents[enclosing_packages])


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(str(number) for number in version)
