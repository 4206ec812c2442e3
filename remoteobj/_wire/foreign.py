"""Pickles between two Python environments, which may have other names for the same things.

A worker in another environment has the caller's cloudpickle under a private name, so that both
sides agree on it, and the environment's own stays as it is.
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

OWN_CLOUDPICKLE = "_remoteobj_cloudpickle"
VERSION = sys.version_info[:2]

is_worker = OWN_CLOUDPICKLE in sys.modules
cloudpickle: Any = importlib.import_module(OWN_CLOUDPICKLE if is_worker else "cloudpickle")

unpickle = pickle.loads
reducers: portable.Reducers = {}  # Not in `copyreg`, which `deepcopy` heeds too.

_RECIPES = {"numpy": portable.dtypes_of, "numpy.random": portable.generators_of}
_WORKERS_RECIPES = {
    **dict.fromkeys(["gym.spaces", "gymnasium.spaces"], portable.spaces_of),
    "gym.wrappers.frame_stack": portable.frames_of,
    "gymnasium.wrappers.frame_stack": portable.frames_of,
}
_NUMPY_CORE = re.compile(r"numpy\._?core\b")
_MOVED = {
    OWN_CLOUDPICKLE: cloudpickle.Pickler.__module__,
    "cloudpickle.cloudpickle": cloudpickle.Pickler.__module__,
    "numpy.rec": "numpy",
    "pathlib._local": "pathlib",  # Python 3.13's.
}


@cache
def translate_from_now_on() -> None:
    """For all pickles, since a value may be unpickled long after it has come from its worker."""
    global unpickle
    unpickle = _unpickle  # type: ignore[assignment]
    for module, find in (_RECIPES | (_WORKERS_RECIPES if is_worker else {})).items():
        after_import(module, partial(_add_reducers, find))


def _add_reducers(find: Callable[[Any], portable.Reducers], module: Any) -> None:
    reducers.update(find(module))


def _unpickle(data: Any, buffers: Any) -> Any:
    return _Translator(io.BytesIO(data), buffers=buffers).load()


class _Translator(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            if _NUMPY_CORE.match(module):
                if name == "_frombuffer":
                    return _array
                is_old = importlib.import_module("numpy").__version__.startswith("1.")
                module = _NUMPY_CORE.sub("numpy.core" if is_old else "numpy._core", module)
            elif (module, name) == ("numpy", "bool"):
                name = "bool_"
            return super().find_class(_MOVED.get(module, module), name)
        except (ImportError, AttributeError) as error:
            raise ImportError(f"{sys.executable} lacks {module}.{name} ({error})") from error


def _array(memory: Any, dtype: Any, shape: Any, order: str, axes: Any = None) -> Any:
    """Only newer NumPys know the order "K"."""
    flat = importlib.import_module("numpy").frombuffer(memory, dtype)
    return flat.reshape(shape).transpose(axes) if order == "K" else flat.reshape(shape, order=order)


def code_mismatch(made_by: tuple[int, ...], wanted_by: tuple[int, ...]) -> str:
    return (
        "lambdas, and the functions and classes of your script, are sent as bytecode, and that of "
        "Python {}.{} cannot run in {}.{}. Put the code in a module beside the script, and refer "
        'to it by by_name("module:name")'.format(*made_by, *wanted_by)
    )


if is_worker:
    translate_from_now_on()
