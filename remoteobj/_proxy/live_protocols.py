"""How a live value answers local code that was written for the real object.

NumPy, torch and pandas each have a protocol by which a foreign value takes an operation over, and
a live value uses it to run the operation in its worker. Where local code cannot get the right
answer, it gets an error that names `copy.deepcopy`.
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
from remoteobj._proxy.kept import is_live
from remoteobj._proxy.live_commands import run

_ABOVE_ANY_PANDAS_PRIORITY = 10**6


def needs_copy(description: Description, attempt: str) -> TypeError:
    return TypeError(
        f"cannot {attempt}, because this {description.name} is a live value that stays in its "
        "worker. copy.deepcopy(value) gives you a local copy"
    )


def class_for(frame: FrameType, stand_in: Any) -> type:
    """A stand-in's `__class__`, as the code in `frame` should see it."""
    description: Description = stand_in._remoteobj_description
    if frame.f_code is json.JSONEncoder.default.__code__:  # It would say that a dict is no JSON.
        raise needs_copy(description, "encode it as JSON")
    use = current_use(frame)
    if use == "isinstance":  # The nearest class that this process has will do.
        candidates = description.lineage
    elif use == "__class__":
        candidates = description.lineage[:1]
    else:
        candidates = []
    local_classes = (name.find() for name in candidates)
    return next(filter(None, local_classes), type(stand_in))


def build_local(description: Description, args: Args, kwargs: Kwargs) -> Any:
    local_class = description.local_class()
    if local_class is None or local_class.__module__ not in ("builtins", "collections"):
        raise needs_copy(description, "call or subclass its class in your process")
    return local_class(*args, **kwargs)


def members_for(description: Description) -> dict[str, Any]:
    """What the stand-in class needs for the protocols that the object's class takes part in."""
    names = description.special_names
    members = {name: _PROTOCOLS[name] for name in names & _PROTOCOLS.keys()}
    if "__array_interface__" in names:
        members["__array__"] = _array
    local_class = description.local_class()
    if dataclasses.is_dataclass(local_class):
        members["__dataclass_fields__"] = local_class.__dataclass_fields__
    # Text hashes differently in each process, and an equal local value must have an equal hash.
    if description.hashes_as is tuple:
        members["__hash__"] = lambda self: hash(tuple(self))
    elif description.hashes_as is str:
        members["__hash__"] = lambda self: hash(_hand_over(self, str.__str__, (self,), {}))
    elif description.hashes_by_value and local_class:
        members["__hash__"] = _hash_of_copy
    is_container = not {Mapping, Sequence}.isdisjoint(description.abstract_classes)
    if is_container and description.hashes_as is not str:
        members["__str__"] = _text_of_container
    return members


def _hash_of_copy(self: Any) -> int:
    with suppress(SerializationError, TypeError):
        first = copy.deepcopy(self)
        second = copy.deepcopy(first)
        if hash(first) == hash(second):  # Otherwise no local value is equal to it either.
            return hash(first)
    return run(self, "operate", "__hash__", (), {})  # type: ignore[no-any-return]


def _text_of_container(self: Any) -> str:
    """With `default=str`, JSON would hold the text of a list in place of the list."""
    if sys._getframe(1).f_globals is vars(json.encoder):
        raise needs_copy(self._remoteobj_description, "encode it as JSON")
    return run(self, "operate", "__str__", (), {})  # type: ignore[no-any-return]


def _array(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    if copy is False:
        raise ValueError("a live array cannot be viewed without a copy: use copy.deepcopy(value)")
    proxy = self._remoteobj_proxy
    array = proxy.apply_sync(as_array, dtype)
    return array if proxy._worker.is_remote else array.copy()


def _hand_over(stand_in: Any, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    return run(stand_in, "operate", "__function__", (function, *args), kwargs)


def _array_ufunc(self: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    return _hand_over(self, function, inputs, kwargs)


def _array_function(self: Any, function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    if function.__name__.startswith("save"):  # A relative path means another file in the worker.
        args, kwargs = replace_parts((args, kwargs), _copied, {})
        return function(*args, **kwargs)
    return _hand_over(self, function, args, kwargs)


def _copied(value: Any) -> Any:
    if is_live(value):
        return copy.deepcopy(value)
    return ENTER if type(value) in CONTAINERS else value


def _torch_function(
    cls: type, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    found = changeable_objects([args, kwargs], is_live)
    stand_in = next(value for value, _ in found if type(value) is cls)
    return _hand_over(stand_in, function, args, kwargs or {})


def _pandas_priority(self: Any) -> int:
    """With this, `mine + live` is left to the live value. pandas cannot do that for `+=`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith("pandas."):
        if frame.f_code.co_name == "_inplace_method":
            raise needs_copy(self._remoteobj_description, "use it in an in-place operator")
        frame = frame.f_back
    return _ABOVE_ANY_PANDAS_PRIORITY


def _on_copy(name: str) -> Callable[..., Any]:
    """For DLPack, by which `torch.as_tensor` and its like convert an array. They get a copy."""
    return lambda self, *args, **kwargs: getattr(copy.deepcopy(self), name)(*args, **kwargs)


def _buffer(self: Any, flags: int) -> memoryview:
    """A read-only copy. Python asks for this from version 3.12 on."""
    return memoryview(copy.deepcopy(self)).toreadonly()


_PROTOCOLS: dict[str, Any] = {
    "__array__": _array,
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__torch_function__": classmethod(_torch_function),
    "__pandas_priority__": property(_pandas_priority),
    "__buffer__": _buffer,
    "__dlpack__": _on_copy("__dlpack__"),
    "__dlpack_device__": lambda self: run(self, "invoke", "__dlpack_device__", (), {}),
}
