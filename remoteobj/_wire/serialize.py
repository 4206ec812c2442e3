"""Values to packets and back: marshal or plain pickle where that is right, else cloudpickle."""

import io
import marshal
import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np

from remoteobj._errors import SerializationError

T = TypeVar("T")


class Bundle(NamedTuple):
    """A pickle, and the array memory that it refers to without containing."""

    data: Any
    buffers: Sequence[Any]


Packet = bytes | bytearray | Bundle
# A packet that can be kept or pickled: its data in chunks, and copies of its buffers.
Sealed = tuple[list[bytes], list[bytes]]

# Pickling runs the user's code, which may raise anything or even try to exit.
PICKLING_ERRORS = (Exception, SystemExit)

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_SHORT_ATOMS = ATOMS - {str, bytes}
_CHUNK_BYTES = 64 * 1024
_PICKLE_STARTS_WITH = pickle.PROTO[0]  # Which marshal never does.

_plain_types: set[type] = set()
_complete_classes: weakref.WeakSet[type] = weakref.WeakSet()


def plain(kind: type[T]) -> type[T]:
    """Promise that a named tuple holds nothing but `ATOMS` in tuples, lists and dicts.

    It then arrives as a bare tuple. It travels by marshal, which is faster than pickle, but which
    would turn an array or a NumPy scalar into bytes without a word.
    """
    _plain_types.add(kind)
    return kind


def dumps(value: Any) -> Packet:
    """Serialise `value`. The packet's buffers are views of its arrays, not copies."""
    if type(value) in _plain_types:
        value = tuple(value)
        try:
            return marshal.dumps(value)
        except ValueError:  # It stops at 2 GiB.
            pass
    elif type(value) in _SHORT_ATOMS:
        return marshal.dumps(value)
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
        return data
    views = [buffer.raw() for buffer in buffers]
    return dumps_carefully(value) if any(view.readonly for view in views) else Bundle(data, views)


def dumps_carefully(value: object, modules: set[str] | None = None) -> Bundle:
    """Pickle with cloudpickle, adding to `modules` those that unpickling will import."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _CarefulPickler(file, 5, buffer_callback=buffers.append)
    pickler.modules = set() if modules is None else modules
    pickler.dump(value)
    return Bundle(file.getvalue(), [buffer.raw() for buffer in buffers])


def loads(packet: Packet) -> Any:
    """Unpickle a packet, whose buffers become the memory of the arrays."""
    data, buffers = packet if isinstance(packet, Bundle) else (packet, None)
    if data[0] != _PICKLE_STARTS_WITH:
        return marshal.loads(data)
    return pickle.loads(data, buffers=buffers)


def seal(packet: Packet, known: dict[bytes, bytes] | None = None) -> Sealed:
    """Detach a packet from its arrays. Packets sealed with one `known` share their equal parts."""
    data, views = packet if isinstance(packet, Bundle) else (packet, ())
    if known is None:
        return [bytes(data)], list(map(bytes, views))
    chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
    return (
        [known.setdefault(chunk, chunk) for chunk in map(bytes, chunks)],
        [known.setdefault(buffer, buffer) for buffer in map(bytes, views)],
    )


def reopen(sealed: Sealed) -> Packet:
    """A packet with memory of its own."""
    chunks, buffers = sealed
    return Bundle(b"".join(chunks), list(map(bytearray, buffers)))


def unseal(sealed: Sealed) -> Any:
    """Make a new copy of a sealed packet's value."""
    return loads(reopen(sealed))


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


def _reduce_array(array: Any) -> Any:
    if array.dtype.hasobject:
        return array.__reduce__()
    if not array.nbytes:
        return np.empty, (array.shape, array.dtype)
    memory = np.require(array, requirements=("C", "W")).reshape(-1).view(np.uint8)
    return np.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(memory))


class _CarefulPickler(cloudpickle.Pickler):  # type: ignore[misc]
    modules: set[str]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return _reduce_array(value)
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
