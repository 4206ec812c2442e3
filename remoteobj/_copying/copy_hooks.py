"""`register_at_copy`, and what it has been given. `_copying/hooks.py` runs that."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Registration(NamedTuple):
    before: Callable[[], object] | None
    after_in_source: Callable[[], object] | None
    after_in_copy: Callable[[], object] | None


registrations: list[Registration] | None = None  # `None` in a process that is never copied.


def collect() -> list[Registration]:
    """Keep them from now on, in the list that is returned."""
    global registrations
    if registrations is None:
        registrations = []
    return registrations


def register_at_copy(
    *,
    before: Callable[[], object] | None = None,
    after_in_source: Callable[[], object] | None = None,
    after_in_copy: Callable[[], object] | None = None,
) -> None:
    """Have functions called around each snapshot or clone of this worker. They may be `async def`.

    A hook's error fails that copy. Outside a worker that can be copied, this does nothing.

    Args:
        before: Closes what cannot be copied, such as a shell, a socket or a database. As with
            `os.register_at_fork`, these run last to first, and the others first to last.
        after_in_source: Opens it again in the source, even if the copy has failed.
        after_in_copy: Opens it again in each clone or restored env, but not in an idle snapshot.
    """
    new = Registration(before, after_in_source, after_in_copy)
    given = {name: hook for name, hook in new._asdict().items() if hook is not None}
    if not given:
        raise TypeError("At least one argument is required: before, after_in_source, after_in_copy")
    for name, hook in given.items():
        if not callable(hook):
            raise TypeError(f"{name!r} must be callable, not {type(hook).__name__}")
    if registrations is not None:
        registrations.append(new)
