"""`Settings`: the commands that a new object must get, in order to be like the one it replaces.

A *setting* is a command that is repeated after a restart, such as a `set` or a `broadcast`. Every
setting is kept, in order, because nothing says whether a method replaces a value or adds to it. But
a long run may send a setting at every step. So past a bound, a setting is forgotten if a later one
has the same *topic*: the same method, text arguments and keys.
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
    """What `Settings` needs to know of a command."""

    @property
    def topic(self) -> str:
        """What the setting is about. It overwrites the earlier settings with the same topic."""

    @property
    def size(self) -> int:
        """About how many bytes it takes to remember the setting."""


T = TypeVar("T", bound=Setting)


class Settings(Generic[T]):
    """The settings of one env, or of a pool.

    Ctrl-C: each method can be called again with the same command, if it was interrupted.
    """

    def __init__(self) -> None:
        # In the order sent. The key is the command's `id` for `add`, and its topic for `replace`.
        self._commands: dict[int | str, T] = {}
        self._bytes = 0
        self._most_settings = MOST_SETTINGS
        self._most_bytes = MOST_BYTES

    def commands(self) -> list[T]:
        """Return the commands that a new object must get, in order."""
        return list(self._commands.values())

    def add(self, command: T) -> None:
        """Add a command, and keep the earlier ones with its topic unless there are too many."""
        self._commands[id(command)] = command
        self._bytes += command.size
        if len(self._commands) > self._most_settings or self._bytes > self._most_bytes:
            self._forget_overwritten()

    def replace(self, command: T) -> None:
        """Add a command, such as an env's `load`, in place of the last one that had its topic."""
        self._commands.pop(command.topic, None)
        self._commands[command.topic] = command

    def copy(self) -> "Settings[T]":
        """Return settings that are the same now, and change independently."""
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
    """Return a name that two calls share if they have the same text and keys in the same places.

    So `set_rate("lr", 0.1)` has the topic of `set_rate("lr", 0.2)`, but not that of
    `set_rate("decay", 0.1)`.
    """
    args, kwargs = arguments
    found: list[tuple[str, str]] = []  # The place of each text or key, and then the text.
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
            if not _WITHOUT_TEXT.issuperset(map(type, value)):  # Quick, for long lists of numbers.
                seen.add(id(value))
                waiting.extend((f"{place}[{index}]", item) for index, item in enumerate(value))
        else:
            for key, item in _named_items(value).items():
                seen.add(id(value))
                found.append((place, repr(key)))
                waiting.append((f"{place}[{key!r}]", item))
    digest = hashlib.blake2b(ascii(sorted(found)).encode(), digest_size=16)
    return f"{path}({digest.hexdigest()})"


def _named_items(value: Any) -> dict[Any, Any]:
    """Return the items of a dict, or the fields of a record. Other values have none."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(value)
    if issubclass(kind, SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    return {}


def size_of(copied: Any) -> int:
    """Return about how many bytes a copy of some arguments keeps alive."""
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
