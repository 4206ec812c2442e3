"""The objects that stay in a worker while its caller holds a `Ref` or a `Stream` to them.

The caller picks each one's number before the command is sent, and never picks one twice. So it can
let go of a result whether or not the command succeeded, and another worker's number is never ours.
"""

import io
import pickle
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable
from typing import Any, NamedTuple

from remoteobj._host.live import is_async
from remoteobj._wire.serialize import Bundle, Packet, loads

_PICKLED_FILE = pickle.SHORT_BINUNICODE + b"\x13_file_reconstructor"  # cloudpickle's maker of one.
_LARGEST_HANDLE = 4096  # A longer pickle is surely data, and not worth a trial.


class Kept(NamedTuple):
    """The reply in place of a result that stays."""

    class_name: str
    class_key: int  # The same for all values that one `live` class can stand for.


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

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._objects.pop(number, None)
            self._generators.pop(number, None)

    def begin_stream(self, number: int, source: Any, owns_source: bool) -> Kept:
        is_awaited = isinstance(source, AsyncIterable) and not isinstance(source, Iterable)
        iterator = aiter(source) if is_awaited else iter(source)
        is_ours = owns_source or iterator is not source
        if is_ours and isinstance(iterator, Generator | AsyncGenerator):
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
    return await anext(iterator, EndOfStream)


async def _close(generator: AsyncGenerator[Any, None]) -> None:
    await generator.aclose()
