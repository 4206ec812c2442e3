"""How a new Python interpreter is started for a worker or a supervisor, on every system.

The new interpreter must find the same modules as the caller, without running the caller's script.
So it is started with `-c` and a short program. That program reads its *start data*, which holds the
search path and the arguments, and then calls `main` in one of our modules. The start data is not on
the command line, whose size is limited. Each system has its own way to pass it.
"""

from __future__ import annotations

import marshal
import sys
from typing import Any, NamedTuple

from remoteobj._wire import foreign

# `read_data` assigns to `data` what `Interpreter.start_data` returned.
_START_PROGRAM = """
import marshal, sys
{read_data}
folders, keeps_own_path, files, sys.argv[:], arguments = marshal.loads(data)
sys.path[:] = folders + [folder for folder in sys.path if folder and keeps_own_path]
for name, file in files.items():
    from importlib import util
    spec = util.spec_from_file_location(name, file)
    sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
import {module} as module
module.main(*arguments)
"""


class Interpreter(NamedTuple):
    """A Python to start, and where it is to find its modules."""

    executable: str
    base_executable: str  # In a virtual environment, the Python that the environment was made from.
    flags: list[str]  # Command-line options, such as "-O".
    folders: list[str]  # The start of its `sys.path`.
    keeps_own_path: bool  # Whether its usual `sys.path` follows those folders.
    files: dict[str, str]  # By module name, the files of modules that are not on its path.

    def command(self, module: str, read_data: str) -> list[str]:
        """The arguments, after the executable, that run `module.main`.

        `read_data` is a line of code that assigns the start data to the variable `data`.
        """
        return [*self.flags, "-c", _START_PROGRAM.format(module=module, read_data=read_data)]

    def start_data(self, arguments: Any) -> bytes:
        """The `arguments` for `main` must be plain values, which `marshal` can write."""
        argv = [str(argument) for argument in sys.argv]
        return marshal.dumps((self.folders, self.keeps_own_path, self.files, argv, arguments))


def this_interpreter() -> Interpreter:
    """Describe the running Python, so that another like it can be started."""
    import subprocess  # Imported here, because most workers start without it.

    return Interpreter(
        executable=sys.executable,
        base_executable=getattr(sys, "_base_executable", sys.executable),
        flags=subprocess._args_from_interpreter_flags(),  # type: ignore[attr-defined]
        folders=[str(folder) for folder in sys.path],
        keeps_own_path=False,
        files=our_files() if foreign.is_worker else {},
    )


def our_files() -> dict[str, str]:
    """The files of remoteobj and cloudpickle, for a Python in which they are not installed.

    Putting their folders on its path instead would also give it the caller's other packages.
    """
    cloudpickle = sys.modules[foreign.cloudpickle.Pickler.__module__]
    return {
        foreign.OWN_CLOUDPICKLE: str(cloudpickle.__file__),
        "remoteobj": str(sys.modules["remoteobj"].__file__),
    }
