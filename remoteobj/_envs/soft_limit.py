"""A batch's `soft_timeout`, which limits each env's own call, however many share a worker.

While an env's code runs, only the caller can interrupt it: that is a part of the command, with a
limit of its own (see `_host/caller.py`). While a coroutine waits, a timer here cancels it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from time import monotonic
from types import CoroutineType, coroutine
from typing import Any

from remoteobj._errors import CallTimeout
from remoteobj._host.host import Host, Overdue
from remoteobj._wire.processes import GRACE_SECONDS, Stragglers, existing_processes, started_by
from remoteobj._wire.system import children, descendants, interrupt

# An interrupt could break asyncio's own code, so a coroutine must really be blocking to get one.
_SHORTEST_SLICE = 0.25
_TICK_SECONDS = 0.025


class SoftLimit:
    """One for all the envs of a worker."""

    def __init__(self, host: Host, is_shared: bool) -> None:
        self._host, self._is_shared = host, is_shared
        self._owners: dict[int, int | None] = {}  # By child process, the env that started it.
        self._busy_seconds = 0.0  # For so long coroutines have kept each other from running.
        self._stragglers = Stragglers()

    def run(
        self, env: int, name: str, seconds: float, function: Callable[..., Any], *args: Any
    ) -> Any:
        """`function(*args)`. It or its coroutine raises `CallTimeout` after `seconds`."""
        if seconds == math.inf:
            return function(*args)
        call = _Call(env, name, seconds, existing_processes())
        try:
            value = self._run_part(call, seconds, function, *args)
        except Overdue as overdue:
            raise call.error() from overdue.__cause__
        return self._await(call, value) if type(value) is CoroutineType else value

    def note_processes(self, env: int | None) -> None:
        """The new ones are `env`'s. `None` is for those of a task or thread, which may be any's."""
        if self._is_shared:
            self._owners = {pid: self._owners.get(pid, env) for pid in children()}

    def _spared(self, call: _Call) -> list[int]:
        others = [pid for pid, env in self._owners.items() if env != call.env]
        return [*call.older, *others, *(each for pid in others for each in descendants(pid))]

    def _run_part(
        self, call: _Call, seconds: float, function: Callable[..., Any], *args: Any
    ) -> Any:
        self.note_processes(None)
        try:
            return self._host.run_part(seconds, self._spared(call), function, *args)
        finally:
            self.note_processes(call.env)

    async def _await(self, call: _Call, inner: Coroutine[Any, Any, Any]) -> Any:
        try:
            value = await self._drive(call, inner)
        except BaseException as error:
            if type(error) is Overdue:
                raise call.error() from error.__cause__
            if call.is_overdue and not self._host.is_from_outside(error):
                raise call.error() from error
            raise
        if call.is_overdue:
            raise call.error()
        return value

    @coroutine
    def _drive(self, call: _Call, inner: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await `inner`, with each slice between two of its waits as a part."""
        self._watch(call, self._clock())
        resume, value = inner.send, None
        try:
            while True:
                left = call.seconds if call.is_overdue else call.seconds - call.spent
                start, waited = monotonic(), self._seconds_in_caller()
                try:
                    call.waits_for = self._run_part(call, max(left, _SHORTEST_SLICE), resume, value)
                except StopIteration as stop:
                    return stop.value
                finally:
                    self._busy_seconds += (took := monotonic() - start)
                    if took > _SHORTEST_SLICE:
                        took -= self._host.paused_seconds(start)
                    call.spent += took - (self._seconds_in_caller() - waited)
                try:
                    resume, value = inner.send, (yield call.waits_for)
                except BaseException as error:
                    resume, value = inner.throw, error
                if call.cancel:
                    resume, value, call.cancel = inner.throw, call.cancel, None
        finally:
            call.timer.cancel()

    def _seconds_in_caller(self) -> float:
        return self._host.caller.waited_seconds if self._host.caller else 0.0

    def _clock(self) -> float:
        """It stands during slices, which each call counts for itself."""
        return monotonic() - self._busy_seconds

    def _watch(self, call: _Call, since: float) -> None:
        """Count the time that it waits. A late tick means that the whole loop was held up."""
        import asyncio

        loop = asyncio.get_running_loop()
        call.spent += min((now := self._clock()) - since, 2 * _TICK_SECONDS)
        if (left := call.seconds - call.spent) > 0 or not call.timer:
            call.timer = loop.call_later(min(left, _TICK_SECONDS), self._watch, call, now)
            return
        call.is_overdue = True
        if not (call.waits_for and call.waits_for.cancel()):
            call.cancel = asyncio.CancelledError()
        self.note_processes(None)
        # In a shared worker, a background job that has lost its parent may be any env's.
        adopted = children(os.getppid()) if self._is_shared else []
        started = started_by(os.getpid(), os.getppid(), [*self._spared(call), *adopted])
        interrupt(started)
        self._stragglers.add(started)
        loop.call_later(GRACE_SECONDS + _TICK_SECONDS, self._stragglers.kill_overdue)


@dataclass
class _Call:
    env: int
    name: str
    seconds: float
    older: list[int]  # The processes that it has not started.
    # The rest is for a coroutine.
    spent: float = 0.0
    is_overdue: bool = False
    timer: Any = None
    waits_for: Any = None
    cancel: BaseException | None = None  # To throw in, if what it waited for was done already.

    def error(self) -> CallTimeout:
        return CallTimeout(
            f"env {self.env} did not finish {self.name} within its soft_timeout of "
            f"{self.seconds:g} s, and was interrupted. The env lives on."
        )
