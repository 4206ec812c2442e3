"""How a stand-in answers local code that was written for the real object.

NumPy, torch and pandas each have a protocol by which a foreign value takes an operation over, and
a stand-in uses it to run the operation in its worker. `isinstance`, `hash` and `dataclasses` get
the answers that the real object would give. Where local code cannot get the right answer, it gets
an error that names `copy.deepcopy`.

The functions whose first parameter is `self` become methods of stand-in classes.
"""

import copy
import dataclasses
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from remoteobj._errors import SerializationError
from remoteobj._host.changes import changeable_objects
from remoteobj._host.copy_rule import CONTAINERS, ENTER, replace_parts
from remoteobj._host.describing import Description
from remoteobj._host.operations import as_array
from remoteobj._host.verbs import Args, Kwargs
from remoteobj._proxy.asking_code import current_use
from remoteobj._proxy.holds import is_live
from remoteobj._proxy.live_commands import operate, run

_ABOVE_ANY_PANDAS_PRIORITY = 10**6


def members_for(description: Description) -> dict[str, Any]:
    """Return what a stand-in class needs for the protocols that the described class has."""
    names = description.special_names
    members = {name: _PROTOCOLS[name] for name in names & _PROTOCOLS.keys()}
    if "__array_interface__" in names:  # That gives an address, which is no use in this process.
        members["__array__"] = _array
    if "__sympy__" in names:
        # SymPy compares values by their types, so it must not take a stand-in for its own. It
        # converts a foreign value with `_sympy_`. Its values are immutable, so a copy is exact.
        members["__sympy__"] = None
        members["_sympy_"] = _local_copy

    local_class = description.local_class()
    if dataclasses.is_dataclass(local_class):
        members["__dataclass_fields__"] = local_class.__dataclass_fields__

    # Text hashes differently in each process, and an equal local value must have an equal hash.
    if description.hashes_as is tuple:
        members["__hash__"] = _hash_as_tuple
    elif description.hashes_as is str:
        members["__hash__"] = _hash_as_str
    elif description.hashes_by_value and local_class:
        members["__hash__"] = _hash_of_copy

    abstract_classes = description.abstract_classes
    is_container = Mapping in abstract_classes or Sequence in abstract_classes
    if is_container and description.hashes_as is not str:
        members["__str__"] = _text_of_container
    return members


def _needs_copy(description: Description, attempt: str) -> TypeError:
    return TypeError(
        f"cannot {attempt}, because this {description.name} is a live value that stays in its "
        "worker. copy.deepcopy(value) gives you a local copy"
    )


def _call_in_worker(stand_in: Any, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Call `function` in the stand-in's worker, where each stand-in in the arguments is real."""
    return run(stand_in, "operate", "__function__", (function, *args), kwargs)


# Python itself and its standard library.


def class_for(frame: FrameType, stand_in: Any) -> type:
    """Return a stand-in's `__class__`, as the code in `frame` should see it.

    Only Python code is shown the real class: see `asking_code.py`.
    """
    description: Description = stand_in._remoteobj_description
    if frame.f_code is json.JSONEncoder.default.__code__:
        # The encoder is building its error, which would say that a dict cannot be JSON.
        raise _needs_copy(description, "encode it as JSON")
    if "__sympy__" in description.special_names and _is_in_sympy(frame):
        return type(stand_in)  # So that SymPy converts it: see `members_for`.
    use = current_use(frame)
    if use == "isinstance":  # The nearest base class that this process has will do.
        class_names = description.lineage
    elif use == "__class__":
        class_names = description.lineage[:1]
    else:
        class_names = []
    for class_name in class_names:
        local_class = class_name.find()
        if local_class:
            return local_class
    return type(stand_in)


def build_local(description: Description, args: Args, kwargs: Kwargs) -> Any:
    """Return a new local instance of the described class, if that is a standard container."""
    local_class = description.local_class()
    if local_class is None or local_class.__module__ not in ("builtins", "collections"):
        raise _needs_copy(description, "call or subclass its class in your process")
    return local_class(*args, **kwargs)


def _hash_as_tuple(self: Any) -> int:
    return hash(tuple(self))


def _hash_as_str(self: Any) -> int:
    text = _call_in_worker(self, str.__str__, (self,), {})
    return hash(text)


def _hash_of_copy(self: Any) -> int:
    """Return the hash of a local copy. If copies have no common hash, return the worker's hash."""
    with suppress(SerializationError, TypeError):
        first = copy.deepcopy(self)
        second = copy.deepcopy(first)
        if hash(first) == hash(second):  # Otherwise no local value is equal to the object either.
            return hash(first)
    return operate(self, "__hash__")  # type: ignore[no-any-return]


def _text_of_container(self: Any) -> str:
    """Refuse `json.dumps(value, default=str)`, which would write a list as a string."""
    if sys._getframe(1).f_globals is vars(json.encoder):
        raise _needs_copy(self._remoteobj_description, "encode it as JSON")
    return operate(self, "__str__")  # type: ignore[no-any-return]


def _buffer(self: Any, flags: int) -> memoryview:
    """Return a read-only copy of the object's memory. Python calls this from version 3.12 on."""
    return memoryview(copy.deepcopy(self)).toreadonly()


# NumPy.


def _array(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    if copy is False:
        raise ValueError("a live array cannot be viewed without a copy: use copy.deepcopy(value)")
    proxy = self._remoteobj_proxy
    array = proxy._run("apply", "as_array", (as_array, dtype), {})
    if proxy._worker.is_remote:  # Pickling has made a copy already.
        return array
    return array.copy()


def _array_ufunc(self: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    return _call_in_worker(self, function, inputs, kwargs)


def _array_function(self: Any, function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    if function.__name__.startswith("save"):
        # Save a copy from here, because a relative path may mean another file in the worker.
        args, kwargs = replace_parts((args, kwargs), _copy_if_live, {})
        return function(*args, **kwargs)
    return _call_in_worker(self, function, args, kwargs)


def _copy_if_live(value: Any) -> Any:
    if is_live(value):
        return copy.deepcopy(value)
    if type(value) in CONTAINERS:
        return ENTER
    return value


# torch, and DLPack, by which `torch.as_tensor` and similar functions convert an array.


def _torch_function(
    cls: type, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    """torch calls this on the class, so the stand-in must be found among the arguments."""
    found = changeable_objects([args, kwargs], is_live)
    stand_in = next(value for value, _ in found if type(value) is cls)
    return _call_in_worker(stand_in, function, args, kwargs or {})


def _dlpack(self: Any, *args: Any, **kwargs: Any) -> Any:
    return copy.deepcopy(self).__dlpack__(*args, **kwargs)


def _dlpack_device(self: Any) -> Any:
    return run(self, "invoke", "__dlpack_device__", (), {})


# pandas.


def _pandas_priority(self: Any) -> int:
    """Make pandas leave `local_frame + stand_in` to the stand-in. It cannot do so for `+=`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith("pandas."):
        if frame.f_code.co_name == "_inplace_method":
            raise _needs_copy(self._remoteobj_description, "use it in an in-place operator")
        frame = frame.f_back
    return _ABOVE_ANY_PANDAS_PRIORITY


# SymPy.


def _is_in_sympy(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("sympy.")


def _local_copy(self: Any) -> Any:
    return copy.deepcopy(self)


# A stand-in class gets each of these members if the real class has a member of that name.
_PROTOCOLS: dict[str, Any] = {
    "__buffer__": _buffer,
    "__array__": _array,
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__torch_function__": classmethod(_torch_function),
    "__dlpack__": _dlpack,
    "__dlpack_device__": _dlpack_device,
    "__pandas_priority__": property(_pandas_priority),
}
