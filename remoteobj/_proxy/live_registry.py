"""Remembers which proxies and stand-in classes exist for the objects of one worker process.

One object must have one stand-in, or `is` would not work on live values. And making a stand-in
class takes a command, which should not be repeated for each instance.
"""

import weakref
from collections import deque
from functools import partial
from typing import Any

from remoteobj._proxy.base import BaseProxy
from remoteobj._workers.connection import Connection
from remoteobj._workers.options import Options

_RECENT_CLASSES = 32


class Registry:
    """The proxies and stand-in classes for one process. It keeps no proxy alive."""

    def __init__(self) -> None:
        # By the object's id in the worker. Proxies with other time limits need their own stand-ins,
        # so the options are part of the key.
        self._proxies: dict[tuple[int, Options], weakref.ref[BaseProxy]] = {}
        self._classes: dict[object, weakref.ref[type]] = {}  # By `Kept.class_key`.
        # Keeps the latest classes alive after their last instance, because more may follow.
        self._recent_classes: deque[type] = deque(maxlen=_RECENT_CLASSES)

    def find_proxy(self, identity: int, options: Options) -> BaseProxy | None:
        reference = self._proxies.get((identity, options))
        return None if reference is None else reference()

    def add_proxy(self, identity: int, proxy: BaseProxy) -> None:
        _add_weakly(self._proxies, (identity, proxy._options), proxy)

    def find_class(self, key: object) -> type | None:
        reference = self._classes.get(key)
        return None if reference is None else reference()

    def add_class(self, key: object, live_class: type) -> None:
        _add_weakly(self._classes, key, live_class)
        self._recent_classes.append(live_class)


def _add_weakly(table: dict[Any, weakref.ref[Any]], key: object, value: Any) -> None:
    """Put a weak reference to `value` into `table`, until the value is freed."""
    # Ctrl-C: the callback of a `WeakValueDictionary` is Python code, which could swallow a
    # KeyboardInterrupt. This callback is not.
    forget = partial(table.pop, key)
    table[key] = weakref.ref(value, forget)


def registry_of(connection: Connection) -> Registry:
    """Return the registry for the process at the other end of `connection`."""
    if connection.live_registry is None:
        connection.live_registry = Registry()
    return connection.live_registry  # type: ignore[no-any-return]
