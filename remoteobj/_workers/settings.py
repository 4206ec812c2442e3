"""`Settings`: the commands that a new object must get, in order to be like the one it replaces.

Every setting is kept, in order, because nothing says whether a method replaces a value or adds to
it. A long run may send one at every step, though. So past a bound, a setting is forgotten if a
later one has the same *topic*: the same method, text arguments and keys.
"""

import dataclasses
import gc
import hashlib
import sys
from enum import Enum
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Generic, Protocol, TypeVar

from remoteobj._host.verbs import Arguments

MOST_SETTINGS = 1000
MOST_BYTES = 64 * 2**20

_WITHOUT_TEXT = frozenset([type(None), bool, int, float, bytes])


class Setting(Protocol):
    @property
    def topic(self) -> str:
        """What it is about. It counts as overwriting the earlier settings with this topic."""

    @property
    def size(self) -> int:
        """About how many bytes it takes to remember it."""


T = TypeVar("T", bound=Setting)


class Settings(Generic[T]):
    """Those of one env, or of a pool. Each change can be repeated, in case it is interrupted."""

    def __init__(self) -> None:
        self._commands: dict[int | str, T] = {}  # In order. The key is an id, or else a topic.
        self._bytes = 0
        self._most_settings = MOST_SETTINGS
        self._most_bytes = MOST_BYTES

    def commands(self) -> list[T]:
        """What a new object must get, in order."""
        return list(self._commands.values())

    def add(self, command: T) -> None:
        self._commands[id(command)] = command
        self._bytes += command.size
        if len(self._commands) > self._most_settings or self._bytes > self._most_bytes:
            self._forget_overwritten()

    def replace(self, command: T) -> None:
        """Add a command of whose topic only the last is kept, such as an env's `load`."""
        self._commands.pop(command.topic, None)
        self._commands[command.topic] = command

    def copy(self) -> "Settings[T]":
        """Settings that are the same now, and change independently."""
        other = Settings[T]()
        vars(other).update(vars(self), _commands=self._commands.copy())
        return other

    def _forget_overwritten(self) -> None:
        latest = {command.topic: key for key, command in self._commands.items()}
        kept_keys = set(latest.values())
        self._commands = {key: each for key, each in self._commands.items() if key in kept_keys}
        self._bytes = sum(command.size for command in self._commands.values())
        # If much is left, wait until it has doubled. Otherwise every `add` would search again.
        self._most_settings = max(MOST_SETTINGS, 2 * len(self._commands))
        self._most_bytes = max(MOST_BYTES, 2 * self._bytes)


def topic_of_call(path: str, arguments: Arguments) -> str:
    """A name that two calls share if they have the same text and keys in the same places."""
    args, kwargs = arguments
    found: list[tuple[str, str]] = []  # Each text or key, after the place where it stands.
    seen: set[int] = set()
    waiting: list[tuple[str, Any]] = [("args", args), ("kwargs", kwargs)]
    while waiting:
        place, value = waiting.pop()
        kind = type(value)  # `isinstance` would send a command to the worker of a live value.
        if issubclass(kind, (str, PurePath, Enum)):
            found.append((place, str(value)))
        elif kind in _WITHOUT_TEXT or id(value) in seen:
            continue
        elif issubclass(kind, (list, tuple, set, frozenset)):
            if not _WITHOUT_TEXT.issuperset(map(type, value)):
                seen.add(id(value))
                waiting.extend((f"{place}[{index}]", item) for index, item in enumerate(value))
        elif items := _named_items(value):
            seen.add(id(value))
            for key, item in items.items():
                found.append((place, repr(key)))
                waiting.append((f"{place}[{key!r}]", item))
    digest = hashlib.blake2b(ascii(sorted(found)).encode(), digest_size=16)
    return f"{path}({digest.hexdigest()})"


def _named_items(value: Any) -> dict[Any, Any]:
    """The items of a dict, or the fields of a record."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(value)
    if issubclass(kind, SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    return {}


def size_of(copied: Any) -> int:
    """About how many bytes a copy of some arguments keeps alive."""
    total = 0
    seen: set[int] = set()
    waiting = [copied]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        library = str(kind.__module__).partition(".")[0]
        if library == "remoteobj" or issubclass(kind, (type, ModuleType, FunctionType)):
            continue  # These are never copied.
        if library in ("numpy", "torch") and hasattr(kind, "nbytes"):
            total += _array_bytes(value)
        else:
            total += sys.getsizeof(value, 0)
            waiting.extend(gc.get_referents(value))
    return total


def _array_bytes(array: Any) -> int:
    try:
        return int(array.nbytes)
    except RuntimeError:  # A sparse tensor does not say.
        return 0
