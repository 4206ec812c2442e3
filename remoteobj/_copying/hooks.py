"""Runs the hooks that the user's code has given to `register_at_copy`.

With them, an object closes what cannot be copied before the fork, and opens it again afterwards.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from contextvars import Context

from remoteobj._copying import copy_hooks
from remoteobj._copying.copy_hooks import Registration
from remoteobj._copying.resources import Resource
from remoteobj._host.host import Host
from remoteobj._system.processes import after_fork
from remoteobj._wire.exceptions import add_note


class Hooks(Resource):
    """Runs the `before` hooks to pause, and the matching `after_` hooks to resume."""

    def __init__(self, host: Host) -> None:
        self.context: Context | None = None  # The env's context, if that is not the host's.
        self.registrations = copy_hooks.collect()  # It includes those of preloaded modules.
        self._host = host
        self._paused: list[Registration] = []  # The registrations whose `after_` hook is due.
        # The object's own forks are never copied. In a copy, `set_up_copy` undoes this.
        after_fork(lambda: copy_hooks.collect_into(None))

    def pause(self) -> None:
        registrations = self.registrations.copy()  # A hook may register more.
        # The positions of those whose `before` has not succeeded. They have nothing to resume.
        unpaused = {index for index, each in enumerate(registrations) if each.before is not None}
        try:
            for index in sorted(unpaused, reverse=True):
                self._run("before", registrations[index].before)
                unpaused.remove(index)
        finally:
            self._paused = [
                each for index, each in enumerate(registrations) if index not in unpaused
            ]

    def resume_source(self) -> None:
        # The stack runs the hooks from first to last, and runs each even if another fails.
        with ExitStack() as hooks:
            while self._paused:
                registration = self._paused.pop()
                hooks.callback(self._run, "after_in_source", registration.after_in_source)

    def set_up_copy(self) -> None:
        copy_hooks.collect_into(self.registrations)

    def resume_copy(self) -> None:
        while self._paused:
            registration = self._paused.pop(0)
            self._run("after_in_copy", registration.after_in_copy)

    def forget(self) -> None:
        """Drop every reference to a hook."""
        self.registrations.clear()
        self._paused.clear()

    def _run(self, name: str, hook: Callable[[], object] | None) -> None:
        """Call a hook as the object's own code, and await it if it is async."""
        if hook is None:
            return
        try:
            result = self._call(hook)
            if isinstance(result, Awaitable):
                self._host.awaited(_as_coroutine(result), self.context)
        except Exception as error:
            add_note(error, f"Raised by a hook that register_at_copy was given as {name}=.")
            raise

    def _call(self, hook: Callable[[], object]) -> object:
        if self.context is None:
            return self._host.enter(hook)
        return self.context.run(hook)


async def _as_coroutine(awaitable: Awaitable[object]) -> None:
    """The host awaits only coroutines, but a hook may also return a task or a future."""
    await awaitable
