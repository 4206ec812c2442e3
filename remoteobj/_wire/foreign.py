"""Pickles between two Python environments, which may have other names for the same things.

A *foreign* worker runs in another environment than its caller, perhaps with other versions of
Python, NumPy and Gym. Three things make their pickles agree:

- The worker loads the caller's cloudpickle under a private name. So both sides have the same
  version, and the environment's own cloudpickle stays as it is.
- When pickling, the reducers in `portable.py` replace those that differ between versions.
- When unpickling, the names of modules that have moved are translated.

The last two cost time, so they are off until `translate_from_now_on` is called.
"""

from __future__ import annotations

import importlib
import io
import pickle
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from remoteobj._system.modules import after_import
from remoteobj._wire import portable

OWN_CLOUDPICKLE = "_remoteobj_cloudpickle"  # The name of the caller's copy in a foreign worker.
VERSION = sys.version_info[:2]

is_worker = OWN_CLOUDPICKLE in sys.modules  # Whether this process is a foreign worker.
cloudpickle: Any = importlib.import_module(OWN_CLOUDPICKLE if is_worker else "cloudpickle")

# `translate_from_now_on` replaces the first of these, and fills the second.
unpickle = pickle.loads
reducers: portable.Reducers = {}  # These are not put in `copyreg`, which `deepcopy` uses too.

# For each module, the function that finds the reducers for its classes.
_REDUCERS_ON_BOTH_SIDES = {
    "numpy": portable.dtype_reducers,
    "numpy.random": portable.generator_reducers,
}
_REDUCERS_IN_WORKERS = {
    "gym.spaces": portable.space_reducers,
    "gymnasium.spaces": portable.space_reducers,
    "gym.wrappers.frame_stack": portable.frame_stack_reducers,
    "gymnasium.wrappers.frame_stack": portable.frame_stack_reducers,
}

_NUMPY_CORE = re.compile(r"numpy\._?core\b")  # NumPy 2 has renamed `core` to `_core`.
# For each name that the other side may use for a module, a name that works here.
_MOVED_MODULES = {
    OWN_CLOUDPICKLE: cloudpickle.Pickler.__module__,
    "cloudpickle.cloudpickle": cloudpickle.Pickler.__module__,
    "numpy.rec": "numpy",
    "pathlib._local": "pathlib",  # Only Python 3.13 has it.
}


@cache
def translate_from_now_on() -> None:
    """Turn translation on for all of this process's pickles.

    It cannot be only for one worker's, because a value may be unpickled long after it has arrived.
    """
    global unpickle
    unpickle = _unpickle_translating  # type: ignore[assignment]
    finders = dict(_REDUCERS_ON_BOTH_SIDES)
    if is_worker:
        finders.update(_REDUCERS_IN_WORKERS)
    for module, find_reducers in finders.items():
        after_import(module, partial(_add_reducers, find_reducers))


def _add_reducers(find_reducers: Callable[[Any], portable.Reducers], module: Any) -> None:
    reducers.update(find_reducers(module))


def _unpickle_translating(data: Any, buffers: Any) -> Any:
    return _Translator(io.BytesIO(data), buffers=buffers).load()


class _Translator(pickle.Unpickler):
    """Looks up each class and function under the name that it has in this environment."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            if _NUMPY_CORE.match(module):
                if name == "_frombuffer":
                    return _array_from_buffer
                is_numpy_1 = importlib.import_module("numpy").__version__.startswith("1.")
                core = "numpy.core" if is_numpy_1 else "numpy._core"
                module = _NUMPY_CORE.sub(core, module)
            elif (module, name) == ("numpy", "bool"):
                name = "bool_"
            return super().find_class(_MOVED_MODULES.get(module, module), name)
        except (ImportError, AttributeError) as error:
            raise ImportError(f"{sys.executable} lacks {module}.{name} ({error})") from error


def _array_from_buffer(memory: Any, dtype: Any, shape: Any, order: str, axes: Any = None) -> Any:
    """Do what NumPy's `_frombuffer` does. Its older versions do not know the order "K"."""
    flat = importlib.import_module("numpy").frombuffer(memory, dtype)
    if order == "K":
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def code_mismatch(made_by: tuple[int, ...], wanted_by: tuple[int, ...]) -> str:
    """Explain why code cannot go from one version of Python to another."""
    return (
        "lambdas, and the functions and classes of your script, are sent as bytecode, and that of "
        f"Python {made_by[0]}.{made_by[1]} cannot run in {wanted_by[0]}.{wanted_by[1]}. Put the "
        'code in a module beside the script, and refer to it by by_name("module:name")'
    )


if is_worker:
    translate_from_now_on()
