"""The objects that stay in a worker while its caller holds a `Ref` or a `Stream` to them.

The caller picks each one's number before the command is sent, and never picks one twice. So it can
let go of a result whether or not the command succeeded, and another worker's number is never ours.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from remoteobj._host.live import Itself, begin_async_loop, is_async
from remoteobj._wire.serialize import PICKLING_ERRORS, Bundle, Packet, dumps, loads

_PICKLED_FILE = pickle.SHORT_BINUNICODE + b"\x13_file_reconstructor"  # cloudpickle's maker of one.
_LARGEST_HANDLE = 4096  # A longer pickle is surely data, and not worth a trial.


class Kept(NamedTuple):
    """The reply in place of a result that stays."""

    class_name: str
    class_key: int  # The same for all values that one `live` class can stand for.
    copies: tuple[Any, ...] = ()  # One, if it was offered and the caller could rebuild it.


class _Offer:
    """Unpickles as `kept`, with a copy of its value if that can be unpickled too."""

    def __init__(self, kept: Kept, packet: Bundle) -> None:
        self._parts = kept, packet.data, list(map(pickle.PickleBuffer, packet.buffers))

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_offer, self._parts


def _take_offer(kept: Kept, data: bytes, buffers: list[Any]) -> Kept:
    with suppress(*PICKLING_ERRORS):
        return kept._replace(copies=(loads(Bundle(data, buffers)),))
    return kept


class EndOfStream:
    """This class is the reply in place of an item, once there are no more."""


def check_copyable(value: Any, packet: Packet) -> None:
    """Raise for what pickles, but gives no copy: h5py's attributes, or an open text file."""
    data, buffers = packet if isinstance(packet, Bundle) else (packet, ())
    holds_file = isinstance(packet, Bundle) and data.find(_PICKLED_FILE) >= 0
    if holds_file or isinstance(value, io.TextIOWrapper):
        raise TypeError("cloudpickle would send only the contents of a file")
    if not buffers and len(data) < _LARGEST_HANDLE and pickle.STACK_GLOBAL in data:
        loads(packet)


class RefTable:
    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._generators: dict[int, Any] = {}  # Those that their stream's end closes.
        self._of_source: list[Any] = []
        self._classes: dict[int, type] = {}

    def __getitem__(self, number: int) -> Any:
        try:
            return self._objects[number]
        except KeyError:
            raise ReferenceError(
                "this reference belongs to another worker, and works only in commands to that one. "
                "Send a copy of what you need from it instead"
            ) from None

    def keep(self, number: int, value: Any) -> Kept:
        self._objects[number], kind = value, type(value)
        self._classes[id(kind)] = kind  # Or another could get its id.
        return Kept(kind.__name__, id(kind) + is_async(value))

    def offer(self, number: int, value: Any) -> Any:
        """For a caller in another environment, who alone can tell whether it has the classes."""
        if value is Itself or value is EndOfStream:
            return value
        try:
            check_copyable(value, packet := dumps(value))
        except PICKLING_ERRORS:
            return self.keep(number, value)
        packet = packet if isinstance(packet, Bundle) else Bundle(packet, ())
        names_a_class = pickle.STACK_GLOBAL in packet.data
        return _Offer(self.keep(number, value), packet) if names_a_class else value

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._objects.pop(number, None)
            self._generators.pop(number, None)

    def begin_stream(self, number: int, source: Any, owns_source: bool) -> Kept:
        is_awaited = isinstance(source, AsyncIterable) and not isinstance(source, Iterable)
        iterator = begin_async_loop(source) if is_awaited else iter(source)
        is_ours = owns_source or iterator is not source
        if is_ours and isinstance(iterator, (Generator, AsyncGenerator)):
            self._generators[number] = iterator
        return self.keep(number, iterator)

    def next_item(self, number: int) -> Any:
        """The item, or a coroutine that gives it."""
        if hasattr(iterator := self[number], "__next__"):
            return next(iterator, EndOfStream)
        return _next_item(iterator)

    def end_stream(self, number: int) -> Any:
        """`None`, or a coroutine that must be awaited."""
        generator = self._generators.get(number)
        self.release([number])
        if isinstance(generator, AsyncGenerator):
            return _close(generator)
        return None if generator is None else generator.close()

    def open_streams(self) -> list[int]:
        return list(self._generators)

    def leave_to_source(self) -> None:
        """In a copy of the worker: no number works here, and no finalizer must run."""
        self._of_source += self._objects.values()
        self.clear()

    def clear(self) -> None:
        self.release(list(self._objects))


async def _next_item(iterator: AsyncIterator[Any]) -> Any:
    try:
        return await iterator.__anext__()
    except StopAsyncIteration:
        return EndOfStream


async def _close(generator: AsyncGenerator[Any, None]) -> None:
    await generator.aclose()
