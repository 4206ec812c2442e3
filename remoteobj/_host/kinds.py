"""How to read the state of each sort of object, and how to write that state into another object.

`changes.py` uses this to repeat on an original what a call has done to its copy. A `Kind` serves
one sort of object, and `KINDS` has them all by name. Both the caller and the worker use them.

To support a new sort of object, write a `Kind`, add it to `KINDS`, and have `kind_of` return its
name. Until then such an object is "opaque": a change to it is detected, and reported as an error.
"""

from __future__ import annotations

import array
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from functools import partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from remoteobj._system.modules import imported
from remoteobj._wire import script
from remoteobj._wire.arrays import is_array
from remoteobj._wire.cloudpickle_internals import is_sent_by_value
from remoteobj._wire.code_pickler import globals_used_by
from remoteobj._wire.serialize import PICKLING_ERRORS
from remoteobj._wire.tensors import tensor_bytes

# Two flags of a class. One that is written in Python has the first, and lacks the second.
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8
# A class that has one of these may have state that is not in its attributes.
_PICKLING_HOOKS = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__"


class CannotWriteBack(Exception):
    """The change is of a sort that cannot be repeated on the original."""


class Kind:
    """Reads and writes the state of one sort of object.

    This base class itself serves the objects that are not copied, such as classes and modules.
    """

    def parts(self, value: Any) -> list[Any]:
        """Return the objects that `value` refers to, and that travel with it."""
        return []

    def read(self, value: Any) -> Any:
        """Return the present state, which shares nothing with `value` but its parts."""
        return None

    def read_change(self, value: Any, before: Any) -> Any:
        """Return what `write` needs to repeat the change since the state `before`, or `None`."""
        now = self.read(value)
        return None if now == before else now

    def write(self, value: Any, change: Any) -> None:
        """Repeat on `value` a change that `read_change` has found in its copy."""
        raise CannotWriteBack

    def would_overwrite(self, value: Any, change: Any, before: Any) -> bool:
        """Return whether `change` would undo a change made to `value` since the state `before`."""
        return self.read_change(value, before) is not None


class _Holder(Kind):
    """A tuple, a bound method or a partial, which cannot change but leads to objects that can."""

    def parts(self, value: Any) -> list[Any]:
        if isinstance(value, (tuple, frozenset)):
            return list(value)
        if type(value) is partial:
            return [value.func, *value.args, *value.keywords.values()]
        if type(value) is MethodType:
            return [value.__self__, value.__func__]
        return [value.__self__]  # The method of a built-in class.


class _Items(Kind):
    """A list, a deque or a set. Its state and its change are both a list of all its items."""

    def parts(self, value: Any) -> list[Any]:
        return list(value)

    def read(self, value: Any) -> Any:
        return self.parts(value)

    def read_change(self, value: Any, before: Any) -> Any:
        now = self.parts(value)
        # Items are compared by identity, because each item has a state of its own.
        is_same = len(now) == len(before) and all(map(operator.is_, now, before))
        return None if is_same else now

    def write(self, value: Any, change: Any) -> None:
        value.clear()
        if type(value) is set:
            value.update(change)
        else:
            value.extend(change)


class _Dict(_Items):
    """A dict. Its state is a list of all its keys, followed by all its values."""

    def parts(self, value: Any) -> list[Any]:
        return [*value, *value.values()]

    def write(self, value: Any, change: Any) -> None:
        count = len(change) // 2
        value.clear()
        for key, item in zip(change[:count], change[count:]):
            value[key] = item


class _ObjectArray(_Items):
    """A NumPy array of Python objects."""

    def parts(self, value: Any) -> list[Any]:
        return list(value.flat)

    def write(self, value: Any, change: Any) -> None:
        if len(change) != value.size:
            raise CannotWriteBack
        numpy = sys.modules["numpy"]
        for index, item in enumerate(change):
            value[numpy.unravel_index(index, value.shape)] = item


class _Variables(Kind):
    """An object whose state is a dict of named variables.

    A change is a pair: a dict of the variables that were assigned, and a list of those that were
    deleted. So two changes conflict only if they touch the same variable.
    """

    def parts(self, value: Any) -> list[Any]:
        return list(self.read(value).values())

    def read_change(self, value: Any, before: Any) -> Any:
        now = self.read(value)
        deleted = [name for name in before if name not in now]
        assigned = {
            name: item
            for name, item in now.items()
            if name not in before or before[name] is not item
        }
        if assigned or deleted:
            return assigned, deleted
        return None

    def would_overwrite(self, value: Any, change: Any, before: Any) -> bool:
        other_change = self.read_change(value, before)
        if other_change is None:
            return False
        return not _names_in(change).isdisjoint(_names_in(other_change))


def _names_in(change: Any) -> set[Any]:
    """Return the names of the variables that a change assigns or deletes."""
    assigned, deleted = change
    return {*assigned, *deleted}


class _Instance(_Variables):
    """An instance of a class that keeps all its state in attributes, and pickles just those."""

    def read(self, value: Any) -> Any:
        attributes = dict(getattr(value, "__dict__", {}))
        attributes.update(slots_of(value))
        return attributes

    def write(self, value: Any, change: Any) -> None:
        assigned, deleted = change
        # The class's own `__setattr__` is bypassed, because it has run on the copy already.
        for name, item in assigned.items():
            if _is_slot(value, name):
                object.__setattr__(value, name, item)
            else:
                vars(value)[name] = item
        for name in deleted:
            object.__delattr__(value, name)


def slots_of(value: Any) -> dict[str, Any]:
    """Return what an object has in its slots, without running any code of its class."""
    slots = {}
    for cls in type(value).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for name, member in vars(cls).items():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):  # The slot is empty.
                    slots[name] = member.__get__(value)
    return slots


def _is_slot(value: Any, name: str) -> bool:
    return type(getattr(type(value), name, None)) is MemberDescriptorType


class _Function(_Variables):
    """A function that travels as code. Its variables are its closure, attributes and globals."""

    def parts(self, value: Any) -> list[Any]:
        defaults = value.__defaults__ or ()
        keyword_defaults = value.__kwdefaults__ or {}
        return [*super().parts(value), *defaults, *keyword_defaults.values()]

    def read(self, value: Any) -> Any:
        variables = {("attribute", name): item for name, item in vars(value).items()}
        for name, cell in _cells_of(value).items():
            with suppress(ValueError):  # The cell is empty.
                variables["cell", name] = cell.cell_contents
        for name, item in globals_used_by(value).items():
            if not script.as_singleton(item):  # The worker has its own, such as a logger.
                variables["global", name] = item
        return variables

    def write(self, value: Any, change: Any) -> None:
        assigned, deleted = change
        if deleted:
            raise CannotWriteBack
        for (place, name), item in assigned.items():
            if place == "cell":
                _cells_of(value)[name].cell_contents = item
            elif place == "global":
                value.__globals__[name] = item
            else:
                vars(value)[name] = item


def _cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


class _Buffer(Kind):
    """A bytearray, an `array.array`, a memoryview, or an object of ctypes."""

    def read(self, value: Any) -> Any:
        return memoryview(value).tobytes()

    def write(self, value: Any, change: Any) -> None:
        if type(value) is bytearray:
            value[:] = change
        elif type(value) is array.array:
            value[:] = array.array(value.typecode, change)
        else:
            memoryview(value).cast("B")[:] = change


class _MemoryFile(Kind):
    """A `BytesIO` or a `StringIO`."""

    def read(self, value: Any) -> Any:
        if value.closed:
            return "closed"
        return value.getvalue(), value.tell()

    def write(self, value: Any, change: Any) -> None:
        if change == "closed":
            value.close()
            return
        content, position = change
        value.seek(0)
        value.truncate()
        value.write(content)
        value.seek(position)


class _Array(Kind):
    """A NumPy array. Its bytes are compared and not its numbers, because a NaN equals nothing."""

    def read(self, value: Any) -> Any:
        return value.shape, value.dtype.str, value.tobytes()

    def write(self, value: Any, change: Any) -> None:
        shape, dtype, content = change
        if (shape, dtype) != (value.shape, value.dtype.str):
            raise CannotWriteBack
        flat = sys.modules["numpy"].frombuffer(content, value.dtype)
        value[...] = flat.reshape(shape)


class _Tensor(Kind):
    """A torch tensor.

    A copy arrives without a gradient. So a gradient that it has afterwards is new, and is added to
    that of the original.
    """

    def read(self, value: Any) -> Any:
        gradient = None
        if value.is_leaf and value.grad is not None:
            gradient = tensor_bytes(value.grad)
        return tuple(value.shape), value.requires_grad, value.is_leaf, tensor_bytes(value), gradient

    def write(self, value: Any, change: Any) -> None:
        shape, requires_grad, is_leaf, content, gradient = change
        if shape != tuple(value.shape) or not (is_leaf and value.is_leaf):
            raise CannotWriteBack
        if content != tensor_bytes(value):
            value.detach().copy_(_tensor_like(value, content))
        value.requires_grad_(requires_grad)
        if gradient is not None:
            new = _tensor_like(value, gradient)
            if value.grad is None:
                value.grad = new
            else:
                value.grad = value.grad + new


def _tensor_like(tensor: Any, content: bytes) -> Any:
    """Return a tensor of `content`, with the dtype, shape and device of `tensor`."""
    flat = sys.modules["torch"].frombuffer(bytearray(content), dtype=tensor.dtype)
    return flat.reshape(tensor.shape).to(tensor.device)


class _PythonRandom(Kind):
    """A `random.Random`."""

    def read(self, value: Any) -> Any:
        return value.getstate()

    def write(self, value: Any, change: Any) -> None:
        value.setstate(change)


class _NumpyRandom(Kind):
    """NumPy's `Generator`, a bit generator, or a `RandomState`, which alone has `get_state`."""

    def read(self, value: Any) -> Any:
        if hasattr(value, "get_state"):
            return _arrays_as_lists(value.get_state(legacy=False))
        return _arrays_as_lists(getattr(value, "bit_generator", value).state)

    def write(self, value: Any, change: Any) -> None:
        if hasattr(value, "set_state"):
            value.set_state(change)
        else:
            getattr(value, "bit_generator", value).state = change


def _arrays_as_lists(state: Any) -> Any:
    """Return `state` with lists for its arrays, so that `==` can compare two states."""
    if type(state) is dict:
        return {key: _arrays_as_lists(item) for key, item in state.items()}
    return state.tolist() if is_array(state) else state


class _TorchRandom(Kind):
    """A `torch.Generator`."""

    def read(self, value: Any) -> Any:
        return tensor_bytes(value.get_state())

    def write(self, value: Any, change: Any) -> None:
        value.set_state(_tensor_like(value.get_state(), change))


class _Opaque(Kind):
    """Any other object. Its pickle shows that it has changed, but not how to repeat the change."""

    def read(self, value: Any) -> Any:
        try:
            return script.fingerprint(value)
        except PICKLING_ERRORS:
            return b"no longer picklable"

    def would_overwrite(self, value: Any, change: Any, before: Any) -> bool:
        return False  # Nothing is ever written.


# The sender of an object tells the receiver its kind, by one of these names.
KINDS: dict[str, Kind] = {
    "fixed": Kind(),
    "holder": _Holder(),
    "items": _Items(),
    "dict": _Dict(),
    "object array": _ObjectArray(),
    "instance": _Instance(),
    "function": _Function(),
    "buffer": _Buffer(),
    "memory file": _MemoryFile(),
    "array": _Array(),
    "tensor": _Tensor(),
    "python random": _PythonRandom(),
    "numpy random": _NumpyRandom(),
    "torch random": _TorchRandom(),
    "opaque": _Opaque(),
}
_KIND_OF_CLASS: dict[type, str] = {
    list: "items",
    set: "items",
    deque: "items",
    dict: "dict",
    OrderedDict: "dict",
    defaultdict: "dict",
    Counter: "dict",
    tuple: "holder",
    frozenset: "holder",
    partial: "holder",
    MethodType: "holder",
    BuiltinMethodType: "holder",
    MethodWrapperType: "holder",
    bytearray: "buffer",
    array.array: "buffer",
    memoryview: "buffer",
    SimpleNamespace: "instance",
}
# By the names of the module and the class, so that nothing is imported for them.
_KIND_OF_NAMED_CLASS = {
    ("_io", "BytesIO"): "memory file",
    ("_io", "StringIO"): "memory file",
    ("random", "Random"): "python random",
    ("torch._C", "Generator"): "torch random",
}


def kind_of(value: Any) -> str:
    """Return the name in `KINDS` for an argument, or for a part of one."""
    cls = type(value)
    if cls in _KIND_OF_CLASS:
        return _KIND_OF_CLASS[cls]
    if is_array(value):
        return "object array" if value.dtype.hasobject else "array"
    if issubclass(cls, (type, ModuleType)):
        return "fixed"
    if cls is FunctionType:
        return "function" if is_sent_by_value(value) else "fixed"
    if issubclass(cls, tuple) and not getattr(value, "__dict__", None):
        return "holder"
    library_kind = _kind_from_library(value)
    if library_kind:
        return library_kind
    if _is_plain_class(cls):
        return "instance"
    return "opaque"


def _kind_from_library(value: Any) -> str | None:
    cls = type(value)
    numpy_random = imported("numpy.random")
    torch = imported("torch")
    if numpy_random and (
        cls in (numpy_random.Generator, numpy_random.RandomState)
        or isinstance(value, numpy_random.BitGenerator)
    ):
        return "numpy random"
    if torch and cls in (torch.Tensor, torch.nn.Parameter):
        is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
        return "tensor" if is_dense and not value.is_meta else None
    if hasattr(cls, "_b_base_"):  # Every class of ctypes has this.
        return "buffer"
    return _KIND_OF_NAMED_CLASS.get((cls.__module__, cls.__name__))


def _is_plain_class(cls: type) -> bool:
    """Return whether the attributes of an instance are all of its state."""
    for base in cls.__mro__[:-1]:  # All but `object`.
        is_compiled = not base.__flags__ & _HEAP_TYPE or base.__flags__ & _IMMUTABLE_TYPE
        if is_compiled and base.__module__ != "typing":
            return False
        if any(hook in vars(base) for hook in _PICKLING_HOOKS):
            return False
    return True
