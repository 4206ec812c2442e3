"""Values to packets and back: marshal or plain pickle where that is right, else cloudpickle."""

import io
import marshal
import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from remoteobj._errors import SerializationError

# A pickle, and the array memory that it refers to without containing.
Packet = tuple[Any, Sequence[Any]]

# Pickling runs the user's code, which may raise anything or even try to exit.
PICKLING_ERRORS = (Exception, SystemExit)

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_SHORT_ATOMS = ATOMS - {str, bytes}  # Marshal stops at 2 GiB.
_MARSHAL_VERSION = 2  # The last that does not spend time on shared references.
_PICKLE_STARTS_WITH = pickle.PROTO[0]  # Which marshal never does.

_complete_classes: weakref.WeakSet[type] = weakref.WeakSet()


class Plain(tuple[Any, ...]):
    """A promise of nothing but `ATOMS` in tuples, lists and dicts. It arrives as a tuple.

    It travels by marshal, which takes a tenth off a cheap step, but which would turn an array or a
    NumPy scalar into bytes without a word.
    """

    __slots__ = ()


def dumps(value: Any) -> Packet:
    """Serialise `value`. The packet's buffers are views of its arrays, not copies."""
    if type(value) is Plain:
        return marshal.dumps(tuple(value), _MARSHAL_VERSION), ()
    if type(value) in _SHORT_ATOMS:
        return marshal.dumps(value, _MARSHAL_VERSION), ()
    buffers: list[pickle.PickleBuffer] = []
    try:
        data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    except Exception:
        return dumps_carefully(value)
    # Plain pickle succeeds on these, and then a script's class is missing on the other side,
    # a strided array has lost its byte order, or a read-only array is still read-only.
    # (`find` is much faster than `in` for bytes.)
    if data.find(b"__main__") >= 0 or data.find(b"_reconstruct") >= 0 or _modules_sent_by_value():
        return dumps_carefully(value)
    if not buffers:
        return data, ()
    views = [buffer.raw() for buffer in buffers]
    return dumps_carefully(value) if any(view.readonly for view in views) else (data, views)


def dumps_carefully(value: object, modules: set[str] | None = None) -> Packet:
    """Pickle with cloudpickle, adding to `modules` those that unpickling will import."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _CarefulPickler(file, 5, buffer_callback=buffers.append)
    pickler.modules = set() if modules is None else modules
    pickler.dump(value)
    return file.getvalue(), [buffer.raw() for buffer in buffers]


def loads(packet: Packet) -> Any:
    """Unpickle a packet, whose buffers become the memory of the arrays."""
    data, buffers = packet
    if data[0] != _PICKLE_STARTS_WITH:
        return marshal.loads(data)
    return pickle.loads(data, buffers=buffers) if buffers else pickle.loads(data)


def seal(packet: Packet) -> Packet:
    """Detach a packet from its arrays, so that it can be kept, or pickled in turn."""
    return packet[0], tuple(map(bytes, packet[1]))


def unseal(packet: Packet) -> Any:
    """Make a new copy of a sealed packet's value."""
    return loads((packet[0], [bytearray(buffer) for buffer in packet[1]]))


def introduce(values: Iterable[object]) -> None:
    """Give the classes in `values` their identity now, so that a fork of us shares it."""
    for value in values:
        with suppress(Exception):
            dumps_carefully(value)


def serialization_error(attempt: str, cause: BaseException) -> SerializationError:
    error = SerializationError(f"could not {attempt}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


_modules_sent_by_value = cloudpickle.list_registry_pickle_by_value


class _CarefulPickler(cloudpickle.Pickler):  # type: ignore[misc]
    modules: set[str]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            if not value.nbytes:
                return np.empty, (value.shape, value.dtype)
            memory = np.require(value, requirements=("C", "W")).reshape(-1).view(np.uint8)
            return np.ndarray, (value.shape, value.dtype, pickle.PickleBuffer(memory))
        if kind is CodeType:  # cloudpickle drops the file name, which tracebacks need.
            return _code_in_file, (value.co_filename, *self.dispatch_table[CodeType](value))
        recipe = super().reducer_override(value)
        if kind is ModuleType:
            self.modules.add(value.__name__)
        elif issubclass(kind, type | FunctionType) and recipe is NotImplemented:
            self.modules.add(str(value.__module__))
        elif issubclass(kind, type) and len(recipe) == 6:
            _complete_classes.add(value)
            make, arguments, state, _, _, fill = recipe
            return make, arguments, (fill, state), None, None, _fill_class_once
        return recipe


def _code_in_file(file: str, make: Callable[..., CodeType], arguments: Any) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def _fill_class_once(cls: type, filling: tuple[Callable[[type, Any], object], Any]) -> None:
    # cloudpickle refills a known class whenever an instance arrives. That would swap the
    # caller's own methods for copies which no longer see the script's globals.
    if cls not in _complete_classes:
        fill, state = filling
        fill(cls, state)
        _complete_classes.add(cls)
