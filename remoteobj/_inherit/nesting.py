"""Refusing to start workers that would start workers without end.

A worker imports the module that defines its object. If importing that module starts the worker,
each worker starts another. So a process is told the *origin* of each worker above it: the top-level
line, of a module or of the script, that started that worker. An environment variable carries the
origins, because a new interpreter imports modules before it reads anything from its caller.
"""

from __future__ import annotations

import os
from types import FrameType

from remoteobj._system.modules import frames
from remoteobj._wire.script import MAIN_NAMES

VARIABLE = "_REMOTEOBJ_ORIGINS"  # It has one origin on each line.
# This limit ends the chains whose origins are unknown, such as those that go by way of a thread.
_MOST_LEVELS = 32

is_built = False  # Whether this process is a worker that has built its object.


def origins_for_workers() -> str:
    """Return the value of `VARIABLE` for new workers. Raise if starting them would never end."""
    origins = os.environ.get(VARIABLE, "").splitlines()
    origin = "unknown"
    frame = next((each for each in frames() if _is_top_level(each)), None)
    if frame:
        origin = f"line {frame.f_lineno} of {os.path.realpath(frame.f_code.co_filename)!r}"
        module = frame.f_globals.get("__name__")
        # Once the object is built, it is a command that imports this module. The next worker may
        # never get that command, so one repeat does not yet prove an endless chain.
        harmless_repeats = 1 if is_built else 0
        if module not in MAIN_NAMES and origins.count(origin) > harmless_repeats:
            raise RuntimeError(
                f"importing the module {module!r} starts workers, at {origin}, and those workers "
                "import it too, so this would never end. Move that line into a function that you "
                'call later, or under `if __name__ == "__main__":`. If the file is your script, '
                f"and workers need another module named {module!r}, rename the script"
            )
    if len(origins) >= _MOST_LEVELS:
        raise RuntimeError(
            f"workers have started workers {_MOST_LEVELS} levels deep, which looks endless. Do "
            "not start an object's worker while building that object, or while importing its "
            "module"
        )
    return "\n".join([*origins, origin])


def _is_top_level(frame: FrameType) -> bool:
    """Whether a frame runs the body of a file, and not a function or a string of code."""
    return frame.f_code.co_name == "<module>" and not frame.f_code.co_filename.startswith("<")
