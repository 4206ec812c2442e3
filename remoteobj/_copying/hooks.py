"""Runs the hooks that the object has given to `register_at_copy`."""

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
    def __init__(self, host: Host) -> None:
        self.context: Context | None = None  # The env's, if it has another than the host's.
        self.registrations = copy_hooks.collect()  # With those of preloaded modules.
        self._host = host
        self._paused: list[Registration] = []  # Those that are owed a call afterwards.
        after_fork(lambda: setattr(copy_hooks, "registrations", None))

    def pause(self) -> None:
        registrations = self.registrations.copy()  # A hook may add to them.
        unpaused = {number for number, each in enumerate(registrations) if each.before is not None}
        try:
            for number in sorted(unpaused, reverse=True):
                self._run("before", registrations[number].before)
                unpaused.remove(number)
        finally:
            self._paused = [each for n, each in enumerate(registrations) if n not in unpaused]

    def resume_source(self) -> None:
        with ExitStack() as hooks:  # Each runs even if another fails.
            while self._paused:
                hooks.callback(self._run, "after_in_source", self._paused.pop().after_in_source)

    def adopt(self) -> None:
        copy_hooks.registrations = self.registrations

    def resume_copy(self) -> None:
        while self._paused:
            self._run("after_in_copy", self._paused.pop(0).after_in_copy)

    def forget(self) -> None:
        self.registrations.clear()
        self._paused.clear()

    def _run(self, name: str, hook: Callable[[], object] | None) -> None:
        if hook is None:
            return
        try:
            result = self._host.enter(hook) if self.context is None else self.context.run(hook)
            if isinstance(result, Awaitable):
                self._host.awaited(_wait_for(result), self.context)
        except Exception as error:
            add_note(error, f"Raised by a hook that register_at_copy was given as {name}=.")
            raise


async def _wait_for(result: Awaitable[object]) -> None:
    await result
