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

VARIABLE = "_REMOTEOBJ_ORIGINS"
_DEEPEST = 32  # This ends the chains that have no top-level line, such as those by way of a thread.

is_built = False  # Whether this process is a worker that has built its object.


def origins_for_workers() -> str:
    """The value of `VARIABLE` for the workers that are being started. Raises if they must not."""
    origins = os.environ.get(VARIABLE, "").splitlines()
    origin = "unknown"
    frame = next(filter(_is_top_level, frames()), None)
    if frame:
        origin = f"line {frame.f_lineno} of {os.path.realpath(frame.f_code.co_filename)!r}"
        module = frame.f_globals.get("__name__")
        # A module that only a later command imports may be one that the next worker never needs.
        harmless_repeats = 1 if is_built else 0
        if module not in MAIN_NAMES and origins.count(origin) > harmless_repeats:
            raise RuntimeError(
                f"importing the module {module!r} starts workers, at {origin}, and those workers "
                "import it too, so this would never end. Move that line into a function that you "
                'call later, or under `if __name__ == "__main__":`. If the file is your script, '
                f"and workers need another module named {module!r}, rename the script"
            )
    if len(origins) >= _DEEPEST:
        raise RuntimeError(
            f"workers have started workers {_DEEPEST} levels deep, which looks endless. Do not "
            "start an object's worker while building that object, or while importing its module"
        )
    return "\n".join([*origins, origin])


def _is_top_level(frame: FrameType) -> bool:
    """Whether it runs the body of a file, and not a function or a string."""
    return frame.f_code.co_name == "<module>" and not frame.f_code.co_filename.startswith("<")
