"""Copies and fingerprints of the user's values: actions, games, settings and observations."""

import dataclasses
import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from remoteobj._step.frozen import freeze, thaw
from remoteobj._wire.foreign import cloudpickle
from remoteobj._wire.serialize import PICKLING_ERRORS


def copy_of(value: Any) -> Any:
    """A deep copy, made as a batch copies the values that it is given."""
    return thaw(freeze(value, local=True))


def fingerprint(value: Any) -> str:
    """A digest that equal values share in every process, which their pickles do not.

    It covers data, and the attributes of `value` itself. Any other object inside counts only by its
    class, for its attributes may hold addresses and hashes, as those of TextWorld's `Game` do.
    Saved states have these digests, so that of a value must never change.
    """

    def describe(other: Any) -> bytes:
        name = type(other).__qualname__.encode()
        return name + digester.digest(object.__getstate__(other)) if other is value else name

    digester = _Digester(describe)
    return digester.digest(value).hex()


def are_surely_equal(one: Any, other: Any) -> bool:
    """Unlike a fingerprint, this compares objects too. It may find equal objects different."""
    digester = _Digester(cloudpickle.dumps)
    try:
        return digester.digest(one) == digester.digest(other)
    except PICKLING_ERRORS:
        return False


class _Digester:
    def __init__(self, describe_object: Callable[[Any], bytes]) -> None:
        self._describe_object = describe_object
        self._enclosing: set[int] = set()  # The ids of the containers that are being read.

    def digest(self, value: Any) -> bytes:
        if id(value) in self._enclosing:
            return b"cycle"
        self._enclosing.add(id(value))
        digest = hashlib.blake2b(digest_size=16)
        for part in self._parts(value):
            digest.update(len(part).to_bytes(8, "big"))
            digest.update(part)
        self._enclosing.remove(id(value))
        return digest.digest()

    def _parts(self, value: Any) -> Iterator[bytes]:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, np.number | np.bool_):
            value = value.item()

        if isinstance(value, Enum):
            yield b"enum"
            yield self.digest(value.value)
        elif isinstance(value, str):
            yield b"text"
            yield value.encode("utf-8", "surrogatepass")
        elif isinstance(value, bytes | bytearray):
            yield b"bytes"
            yield bytes(value)
        elif value is None or isinstance(value, int | float | complex):
            yield b"number"
            yield repr(value).encode()
        elif isinstance(value, Mapping):
            yield b"dict"
            yield from sorted(map(self.digest, value.items()))
        elif isinstance(value, Set):
            yield b"set"
            yield from sorted(map(self.digest, value))
        elif isinstance(value, list | tuple | deque):
            yield b"list"
            yield from map(self.digest, value)
        elif isinstance(value, np.ndarray):
            yield f"array {value.dtype.str} {value.shape}".encode()
            yield self.digest(value.tolist()) if value.dtype.hasobject else value.tobytes()
        elif hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
            yield from self._parts(np.asarray(value))  # A tensor or an image.
        elif isinstance(value, SimpleNamespace):
            yield from self._parts(vars(value))
        elif dataclasses.is_dataclass(type(value)):
            names = [field.name for field in dataclasses.fields(value) if field.compare]
            yield type(value).__qualname__.encode()
            yield self.digest({name: getattr(value, name, None) for name in names})
        else:
            yield b"object"
            yield self._describe_object(value)
