"""Turning values into packets and back, by the fastest method that gives the right result.

A *packet* is a serialised value: either bytes, or a `Bundle` of a pickle and the memory of its
arrays. There are three methods, from the fastest to the slowest:

1. `marshal`, for values that are known to hold nothing but `ATOMS`.
2. Plain pickle. It is tried first for everything else, and its output is searched for the signs of
   a value that it gets wrong.
3. `CarefulPickler`, which is based on cloudpickle, if plain pickle fails or shows such a sign.

A packet refers to the memory of the original arrays, so it must be sent before they change. To keep
a packet for later, `seal` it. A *sealed* packet is a private copy that can be loaded many times.
"""

from __future__ import annotations

import copyreg
import io
import marshal
import pickle
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any, NamedTuple, TypeVar, Union

from remoteobj._errors import ClosedError, SerializationError
from remoteobj._wire import foreign, script
from remoteobj._wire.arrays import COPIED_ARRAY_MARKER, is_array, reduce_array
from remoteobj._wire.cloudpickle_internals import modules_sent_by_value
from remoteobj._wire.code_pickler import CodePickler
from remoteobj._wire.multiprocessing_internals import is_connection, reduce_connection
from remoteobj._wire.tensors import reduce_tensor, tensor_class

T = TypeVar("T")


class Bundle(NamedTuple):
    """A pickle, and the array memory that it refers to without containing."""

    data: Any
    buffers: Sequence[Any]


Packet = Union[bytes, bytearray, Bundle]
# The chunks of a packet's data, and copies of its buffers. This is a plain tuple because steps
# carry sealed values, and a named tuple is much slower to pickle.
Sealed = tuple[list[bytes], list[bytes]]

# Pickling runs the user's code, which may raise anything or even try to exit.
PICKLING_ERRORS = (Exception, SystemExit)

# An *atom* is a value of exactly one of these types. It is immutable and contains no other object.
ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_SHORT_ATOMS = ATOMS - {str, bytes}

_CHUNK_BYTES = 64 * 1024  # The unit in which sealed packets can share their data.
_PICKLE_STARTS_WITH = pickle.PROTO[0]  # The output of marshal never starts with this byte.

_atoms_only_classes: set[type] = set()


def atoms_only(cls: type[T]) -> type[T]:
    """Promise that a named tuple class holds nothing but `ATOMS` in tuples, lists and dicts.

    An instance then arrives as a bare tuple. It travels by marshal, which is faster than pickle,
    but which would silently turn an array or a NumPy scalar into bytes.
    """
    _atoms_only_classes.add(cls)
    return cls


def dumps(value: Any) -> Packet:
    """Serialise `value`. The packet's buffers are the memory of its arrays, and not copies."""
    # Hot path: most messages pass through here, so the checks are not split into functions.
    if type(value) in _atoms_only_classes:
        return dumps_atoms(tuple(value))
    if type(value) in _SHORT_ATOMS:
        return marshal.dumps(value)

    buffers: list[pickle.PickleBuffer] = []
    try:
        if foreign.reducers or "torch" in sys.modules:
            data = _pickle_with_reducers(value, buffers)
        else:
            data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    except Exception:
        return dumps_carefully(value)

    # Plain pickle succeeds on the following values, but the result would be wrong.
    # For bytes, `find` is much faster than `in`.
    if (
        data.find(b"_main__") >= 0  # The script's class would be missing on the other side.
        or data.find(COPIED_ARRAY_MARKER) >= 0  # A strided array would lose its byte order.
        or data.find(b"multiprocessing.connection") >= 0  # A pipe would become another file.
    ):
        return dumps_carefully(value)
    by_value = modules_sent_by_value()
    if by_value and by_value != {script.SPAWNED_NAME}:  # Only cloudpickle honours this request.
        return dumps_carefully(value)
    if not buffers:
        return data
    memories = [buffer.raw() for buffer in buffers]
    if any(memory.readonly for memory in memories):  # The array would arrive read-only.
        return dumps_carefully(value)
    return Bundle(data, memories)


def _pickle_with_reducers(value: object, buffers: list[pickle.PickleBuffer]) -> bytes:
    """Pickle plainly, but with our reducers for tensors and for other Python environments."""
    output = io.BytesIO()
    pickler = pickle.Pickler(output, 5, buffer_callback=buffers.append)
    tensors: dict[Any, Any] = {tensor_class(): reduce_tensor}
    pickler.dispatch_table = copyreg.dispatch_table | foreign.reducers | tensors
    pickler.dump(value)
    return output.getvalue()


def are_atoms(arguments: tuple[Any, Any]) -> bool:
    """Whether an `(args, kwargs)` pair has only positional `ATOMS`, which nothing can change."""
    # Hot path: this runs for each small call, and `map` keeps the loop in C.
    return not arguments[1] and ATOMS.issuperset(map(type, arguments[0]))


def dumps_atoms(value: Any) -> Packet:
    """Serialise a value that is known to be nothing but `ATOMS` in tuples, lists and dicts."""
    try:
        return marshal.dumps(value)
    except ValueError:  # marshal stops at 2 GiB.
        return dumps(value)


def dumps_carefully(value: object) -> Bundle:
    """Serialise a value without trying the faster methods first."""
    return CarefulPickler().bundle(value)


def loads(packet: Packet) -> Any:
    """Return the value of a packet. The packet's buffers become the memory of the arrays."""
    if isinstance(packet, Bundle):
        data, buffers = packet
    else:
        data = packet
        buffers = None
    if data[0] != _PICKLE_STARTS_WITH:
        return marshal.loads(data)
    return foreign.unpickle(data, buffers=buffers)


def seal(packet: Packet, known: dict[bytes, bytes] | None = None) -> Sealed:
    """Copy a packet, so that it no longer depends on the arrays that it was made from.

    Packets that are sealed with the same `known` dict store their equal chunks and buffers once.
    """
    if isinstance(packet, Bundle):
        data, buffers = packet
    else:
        data = packet
        buffers = ()
    if known is None:
        # Hot path: a step seals the values that it keeps, and `map` keeps the loop in C.
        return [bytes(data)], list(map(bytes, buffers))
    starts = range(0, len(data), _CHUNK_BYTES)
    chunks = [_copy_once(data[start : start + _CHUNK_BYTES], known) for start in starts]
    return chunks, [_copy_once(buffer, known) for buffer in buffers]


def _copy_once(memory: Any, known: dict[bytes, bytes]) -> bytes:
    copy = bytes(memory)
    return known.setdefault(copy, copy)


def reopen(sealed: Sealed) -> Packet:
    """Turn a sealed packet back into a packet, with new and writable buffers."""
    chunks, buffers = sealed
    return Bundle(b"".join(chunks), list(map(bytearray, buffers)))


def unseal(sealed: Sealed) -> Any:
    """Make a new copy of a sealed packet's value."""
    return loads(reopen(sealed))


class Pickled:
    """A copy of a value as it is now, which unpickles as the value itself."""

    def __init__(self, value: Any) -> None:
        self._sealed = seal(dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return unseal, (self._sealed,)


class CarefulPickler(CodePickler):
    """The slowest method, which is right for every value that can be sent. Use each instance once.

    This class deals with data, and `CodePickler` with functions and classes. It raises
    `script.TooLarge` for a function that uses a global of more than `largest_global` bytes.
    """

    def __init__(self, largest_global: int = sys.maxsize, output: io.BytesIO | None = None) -> None:
        self._output = io.BytesIO() if output is None else output
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._output, self._buffers, largest_global)

    def bundle(self, value: object) -> Bundle:
        """Pickle a value. If a global of the script is the likely cause of an error, name it."""
        try:
            self.dump(value)
        except Exception as error:
            if self.unpicklable_globals:
                names = ", ".join(self.unpicklable_globals)
                raise pickle.PicklingError(f"{error} (see your script's global {names})") from error
            raise
        return Bundle(self._output.getvalue(), [buffer.raw() for buffer in self._buffers])

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if is_array(value):
            return reduce_array(value)
        if cls is tensor_class():
            self.modules.add("torch")
            return reduce_tensor(value)
        if cls in foreign.reducers:
            return foreign.reducers[cls](value)
        if cls is MethodType and hasattr(type(value.__self__), "_remoteobj_description"):
            return value.__reduce__()  # A live value's method, which the worker finds by its name.
        if is_connection(value):
            return reduce_connection(value)
        if cls.__name__ == "_TemporaryFileWrapper":  # Even a failed copy would delete the file.
            raise TypeError("a NamedTemporaryFile cannot be sent; put its name in a variable first")
        return super().reducer_override(value)


def introduce(values: Iterable[object]) -> script.Fingerprints:
    """Pickle `values` before a fork, so that both processes know their classes by the same ids.

    cloudpickle gives a class a random id when the class is first pickled. Return the fingerprints
    of the script's globals that the values use, which the fork has without being sent them.
    """
    fingerprints: script.Fingerprints = {}
    for value in values:
        pickler = CarefulPickler()
        pickler.fingerprints = fingerprints
        with suppress(Exception):
            pickler.bundle(value)
    return fingerprints


def serialization_error(attempt: str, cause: BaseException) -> Exception:
    """Return the error to raise when an `attempt`, such as "pickle the result", has failed."""
    if type(cause) is ClosedError:  # The value held a reference that has ended. That says it all.
        return cause
    error = SerializationError(f"could not {attempt}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
