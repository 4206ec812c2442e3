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
from functools import cache
from typing import Any

from remoteobj._wire import gym_spaces
from remoteobj._wire.modules import after_import

OWN_CLOUDPICKLE = "_remoteobj_cloudpickle"
VERSION = sys.version_info[:2]

is_worker = OWN_CLOUDPICKLE in sys.modules
cloudpickle: Any = importlib.import_module(OWN_CLOUDPICKLE if is_worker else "cloudpickle")

unpickle = pickle.loads
reducers: dict[type, Callable[[Any], Any]] = {}  # Not in `copyreg`, which `deepcopy` heeds too.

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
    after_import("numpy", lambda np: reducers.update({type(np.dtype("V1")): _reduce_record_type}))
    if is_worker:
        after_import("gym.spaces", lambda spaces: reducers.update(gym_spaces.reducers(spaces)))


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


def _reduce_record_type(dtype: Any) -> Any:
    """NumPy 1 and 2 disagree on the flag of an aligned one."""
    if not (dtype.isalignedstruct and dtype.names):
        return dtype.__reduce__()
    formats, offsets = zip(*(dtype.fields[name][:2] for name in dtype.names))
    fields = {"names": dtype.names, "formats": formats, "offsets": offsets}
    return sys.modules["numpy"].dtype, (fields | {"itemsize": dtype.itemsize}, True)


def code_mismatch(made_by: tuple[int, ...], wanted_by: tuple[int, ...]) -> str:
    return (
        "lambdas, and the functions and classes of your script, are sent as bytecode, and that of "
        "Python {}.{} cannot run in {}.{}. Put the code in a module beside the script, and refer "
        'to it by by_name("module:name")'.format(*made_by, *wanted_by)
    )


if is_worker:
    translate_from_now_on()
