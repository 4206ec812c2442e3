"""How a new interpreter is started, on every system."""

from __future__ import annotations

import marshal
import sys
from typing import Any, NamedTuple

from remoteobj._wire import foreign

# `data` is what `Interpreter.start_data` gives.
_START = """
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
    executable: str
    base_executable: str  # In a virtual environment, that which it was made from.
    flags: list[str]
    folders: list[str]  # To import from.
    keeps_own_path: bool  # After those, it looks where it would by itself.
    files: dict[str, str]  # By name, modules that it could not find.

    def command(self, module: str, read_data: str) -> list[str]:
        """The arguments that run `module.main`. `read_data` is code that assigns `data`."""
        return [*self.flags, "-c", _START.format(module=module, read_data=read_data)]

    def start_data(self, arguments: Any) -> bytes:
        argv = list(map(str, sys.argv))
        return marshal.dumps((self.folders, self.keeps_own_path, self.files, argv, arguments))


def this_interpreter() -> Interpreter:
    import subprocess  # Here, because most workers start without it.

    return Interpreter(
        executable=sys.executable,
        base_executable=getattr(sys, "_base_executable", sys.executable),
        flags=subprocess._args_from_interpreter_flags(),  # type: ignore[attr-defined]
        folders=list(map(str, sys.path)),
        keeps_own_path=False,
        files=our_files() if foreign.is_worker else {},
    )


def our_files() -> dict[str, str]:
    """All that a worker needs of ours, with nothing else from the folders that hold them."""
    modules = {
        foreign.OWN_CLOUDPICKLE: foreign.cloudpickle.Pickler.__module__,
        "remoteobj": "remoteobj",
    }
    return {name: str(sys.modules[module].__file__) for name, module in modules.items()}
