"""The objects that stay in a worker while its caller holds a `Ref`, a `Stream` or a live value.

The caller picks their numbers before the command is sent, and never picks one twice. So it can let
go of a result whether or not the command succeeded, and another worker's number is never ours.

Each command gets a block of `BLOCK_SIZE` numbers, since one reply may hold several live values.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

BLOCK_SIZE = 2**32

_CO_COROUTINE = 0x80


class Kept(NamedTuple):
    """Tells the caller of an object that stays."""

    class_name: str
    class_key: tuple[int, bool]  # The same for all objects that one stand-in class can serve.
    identity: int  # Its `id`. Two kept objects with one identity are the same object.
    hidden_methods: tuple[str, ...]


class EndOfStream:
    """This class is the reply in place of an item, once there are no more."""


class _ClassFacts(NamedTuple):
    serial: int  # Unlike an id, never that of a class that has been freed.
    method_names: frozenset[str]  # Those that an instance's attribute could hide.
    reference: weakref.ref[type]  # Removes these facts when the class is freed.


_class_facts: dict[int, _ClassFacts] = {}  # By the id of the class.
_serials = itertools.count()


def _learn_facts(cls: type) -> _ClassFacts:
    names = set()
    if cls.__dictoffset__:
        for base in cls.__mro__:
            for name, member in vars(base).items():
                is_method = callable(member) or type(member) in (classmethod, staticmethod)
                if is_method and not name.startswith("__"):
                    names.add(name)
    reference = weakref.ref(cls, partial(_class_facts.pop, id(cls)))
    facts = _ClassFacts(next(_serials), frozenset(names), reference)
    _class_facts[id(cls)] = facts
    return facts


def hidden_methods(obj: Any) -> tuple[str, ...]:
    """The methods of the object's class for which the object has an attribute of its own."""
    facts = _class_facts.get(id(type(obj))) or _learn_facts(type(obj))
    if not facts.method_names:
        return ()
    attributes = getattr(obj, "__dict__", {}).keys()
    if attributes.isdisjoint(facts.method_names):
        return ()
    return tuple(attributes & facts.method_names)


def is_async(value: Any) -> bool:
    """Whether it is an `async def` function or method, without importing `inspect`."""
    if type(value) is MethodType:
        value = value.__func__
    return type(value) is FunctionType and bool(value.__code__.co_flags & _CO_COROUTINE)


class RefTable:
    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._generators: dict[int, Any] = {}  # Those that their stream's end closes.
        self._of_source: list[Any] = []

    def __getitem__(self, number: int) -> Any:
        try:
            return self._objects[number]
        except KeyError:
            raise ReferenceError(
                "this reference or live value belongs to another worker, and works only in "
                "commands to that one. Send a copy instead, such as copy.deepcopy(value)"
            ) from None

    def keep(self, number: int, value: Any) -> Kept:
        self._objects[number] = value
        cls = type(value)
        facts = _class_facts.get(id(cls)) or _learn_facts(cls)
        class_key = facts.serial, is_async(value)
        return Kept(cls.__name__, class_key, id(value), hidden_methods(value))

    def release(self, numbers: Iterable[int]) -> None:
        """A block's first number stands for a whole unread reply, unless it has an object."""
        for number in numbers:
            if number in self._objects:
                self._generators.pop(number, None)
                del self._objects[number]
            elif number % BLOCK_SIZE == 0:
                while (number := number + 1) in self._objects:
                    del self._objects[number]

    def begin_stream(self, number: int, source: Any) -> Kept:
        is_awaited = isinstance(source, AsyncIterable) and not isinstance(source, Iterable)
        iterator = type(source).__aiter__(source) if is_awaited else iter(source)
        if isinstance(iterator, (Generator, AsyncGenerator)):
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
