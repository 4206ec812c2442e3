"""The objects that stay in a worker while its caller holds a `Ref`, a `Stream` or a live value.

Such an object is *kept* in the `RefTable` under a number. The caller picks the number before it
sends the command, and never picks a number twice. So the caller can release a result whether or not
the command succeeded, and a number that is meant for another worker finds nothing here.

Each command gets a range of numbers, because one reply may contain several live values. A result
that is kept as a whole has the range's first number, and the live values in a reply have the
numbers after that.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

NUMBERS_PER_COMMAND = 2**32

_CO_COROUTINE = 0x80  # As in `inspect`, which is slow to import.


class Kept(NamedTuple):
    """Tells the caller about an object that stays in the worker."""

    class_name: str
    # The same for all objects that one stand-in class can serve: a serial number for the object's
    # class, and whether the object is an async function.
    class_key: tuple[int, bool]
    identity: int  # The object's `id`. Two kept objects with one identity are the same object.
    hidden_methods: tuple[str, ...]  # See `hidden_methods`.


class EndOfStream:
    """The reply in place of an item, once a stream has no more. The class itself is sent."""


class RefTable:
    """The kept objects of one worker, by number."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._generators: dict[int, Any] = {}  # The streams that must be closed when they end.
        self._objects_of_source: list[Any] = []  # See `leave_to_source`.

    def __getitem__(self, number: int) -> Any:
        try:
            return self._objects[number]
        except KeyError:
            raise ReferenceError(
                "this reference or live value belongs to another worker, and works only in "
                "commands to that one. Send a copy instead, such as copy.deepcopy(value)"
            ) from None

    def keep(self, number: int, value: Any) -> Kept:
        """Keep `value` under `number`, and return what the caller needs to know of it."""
        self._objects[number] = value
        cls = type(value)
        facts = _class_facts.get(id(cls)) or _learn_facts(cls)
        class_key = facts.serial, is_async(value)
        return Kept(cls.__name__, class_key, id(value), hidden_methods(value))

    def release(self, numbers: Iterable[int]) -> None:
        """Drop the objects that have these numbers.

        If a range's first number has no object, it stands for all the objects in the range. That is
        how the caller releases a reply which it has never read.
        """
        for number in numbers:
            if number in self._objects:
                self._generators.pop(number, None)
                del self._objects[number]
            elif number % NUMBERS_PER_COMMAND == 0:
                self._release_range(number)

    def _release_range(self, first_number: int) -> None:
        number = first_number + 1
        while number in self._objects:
            del self._objects[number]
            number += 1

    def clear(self) -> None:
        """Drop all objects."""
        self.release(list(self._objects))

    def begin_stream(self, number: int, source: Any) -> Kept:
        """Keep an iterator over `source`. It is an async iterator only if there is no plain one."""
        iterator: Any
        if isinstance(source, AsyncIterable) and not isinstance(source, Iterable):
            iterator = type(source).__aiter__(source)
        else:
            iterator = iter(source)
        if isinstance(iterator, (Generator, AsyncGenerator)):
            self._generators[number] = iterator
        return self.keep(number, iterator)

    def next_item(self, number: int) -> Any:
        """Return a stream's next item or `EndOfStream`; or a coroutine that gives one of those."""
        iterator = self[number]
        if hasattr(iterator, "__next__"):
            return next(iterator, EndOfStream)
        return _next_async_item(iterator)

    def end_stream(self, number: int) -> Any:
        """Release a stream and close its generator. For an async generator, return a coroutine."""
        generator = self._generators.get(number)
        self.release([number])
        if generator is None:
            return None
        if isinstance(generator, AsyncGenerator):
            return _close_async_generator(generator)
        return generator.close()

    def open_streams(self) -> list[int]:
        """Return the numbers of the streams that have a generator to close."""
        return list(self._generators)

    def leave_to_source(self) -> None:
        """In a copy of the worker: forget all numbers, because the references are the source's.

        The objects are kept alive, because their finalizers must not run here.
        """
        self._objects_of_source += self._objects.values()
        self.clear()


async def _next_async_item(iterator: AsyncIterator[Any]) -> Any:
    try:
        return await iterator.__anext__()
    except StopAsyncIteration:
        return EndOfStream


async def _close_async_generator(generator: AsyncGenerator[Any, None]) -> None:
    await generator.aclose()


def is_async(value: Any) -> bool:
    """Return whether `value` is an `async def` function or method, without importing `inspect`."""
    if type(value) is MethodType:
        value = value.__func__
    return type(value) is FunctionType and bool(value.__code__.co_flags & _CO_COROUTINE)


def hidden_methods(obj: Any) -> tuple[str, ...]:
    """Return the methods of the object's class that an attribute of the object itself hides.

    A stand-in's class has the methods of the object's class, so it must be told of the exceptions.
    """
    facts = _class_facts.get(id(type(obj))) or _learn_facts(type(obj))
    if not facts.method_names:
        return ()
    attributes = getattr(obj, "__dict__", {}).keys()
    if attributes.isdisjoint(facts.method_names):
        return ()
    return tuple(attributes & facts.method_names)


class _ClassFacts(NamedTuple):
    """What is remembered of a class, because each `live` command needs it."""

    serial: int  # Unlike an id, this is never reused after the class has been freed.
    method_names: frozenset[str]  # The methods that an instance's attribute could hide.
    reference: weakref.ref[type]  # Removes these facts when the class is freed.


_class_facts: dict[int, _ClassFacts] = {}  # By the id of the class.
_serials = itertools.count()


def _learn_facts(cls: type) -> _ClassFacts:
    names = set()
    if cls.__dictoffset__:  # Otherwise an instance has no `__dict__`, and can hide nothing.
        for base in cls.__mro__:
            for name, member in vars(base).items():
                is_method = callable(member) or type(member) in (classmethod, staticmethod)
                if is_method and not name.startswith("__"):
                    names.add(name)
    # Ctrl-C: the callback runs no Python code, so no interrupt can be lost inside it.
    forget = partial(_class_facts.pop, id(cls))
    facts = _ClassFacts(next(_serials), frozenset(names), weakref.ref(cls, forget))
    _class_facts[id(cls)] = facts
    return facts
