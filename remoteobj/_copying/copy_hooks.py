"""Defines `register_at_copy`, and keeps the hooks that it is given. `hooks.py` runs them.

The two modules are separate because any process, on any system, may import this one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Registration(NamedTuple):
    """The arguments of one call of `register_at_copy`."""

    before: Callable[[], object] | None
    after_in_source: Callable[[], object] | None
    after_in_copy: Callable[[], object] | None


# `None` in a process that is never copied, where hooks would only keep their objects alive.
_registrations: list[Registration] | None = None


def collect() -> list[Registration]:
    """Keep the hooks that are registered from now on. Return the list that holds them."""
    global _registrations
    if _registrations is None:
        _registrations = []
    return _registrations


def collect_into(registrations: list[Registration] | None) -> None:
    """Add further hooks to the given list, or with `None`, ignore them."""
    global _registrations
    _registrations = registrations


def register_at_copy(
    *,
    before: Callable[[], object] | None = None,
    after_in_source: Callable[[], object] | None = None,
    after_in_copy: Callable[[], object] | None = None,
) -> None:
    """Have functions called around each snapshot or clone of this worker.

    Call it in the worker, as from your env's `__init__`. Outside a worker that can be copied, it
    does nothing. The functions take no arguments, and may be `async def`. If one of them raises,
    that snapshot, restore or clone fails with its error. A restore runs only `after_in_copy`,
    because `before` ran when the snapshot was taken.

    As with `os.register_at_fork`, the `before` functions run in the reverse order of their
    registration, and the others in the order of their registration.

    Args:
        before: Closes what cannot be copied, such as a shell, a socket or a database.
        after_in_source: Opens it again in the worker that was copied, even if the copy has failed.
        after_in_copy: Opens it again in each clone or restored env, but not in an idle snapshot.

    Raises:
        TypeError: If no function is given, or an argument is not callable.
    """
    registration = Registration(before, after_in_source, after_in_copy)
    given = {name: hook for name, hook in registration._asdict().items() if hook is not None}
    if not given:
        raise TypeError("At least one argument is required: before, after_in_source, after_in_copy")
    for name, hook in given.items():
        if not callable(hook):
            raise TypeError(f"{name!r} must be callable, not {type(hook).__name__}")
    if _registrations is not None:
        _registrations.append(registration)
