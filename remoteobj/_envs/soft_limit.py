"""A batch's `soft_timeout`, which limits each env's own call, however many share a worker.

While an env's code runs, only the caller can interrupt it: see `_host/timed_sections.py`.
While a coroutine waits, a timer here cancels it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from time import monotonic
from types import CoroutineType, coroutine
from typing import Any, cast

from remoteobj._errors import CallTimeout
from remoteobj._host.host import Host
from remoteobj._host.timed_sections import Overdue, TimedSections
from remoteobj._system.command_processes import GRACE_SECONDS, Stragglers, started_by
from remoteobj._system.processes import children, descendants, interrupt

# An interrupt could break asyncio's own code, so a coroutine must really be blocking to get one.
_SHORTEST_SLICE = 0.25
_TICK_SECONDS = 0.025
_LONGEST_SECONDS = 1e12  # In microseconds, this fits 64 bits.


class Limit:
    """The soft timeout of one kind of call to one env."""

    __slots__ = "env", "microseconds", "name", "seconds"

    def __init__(self, env: int, name: str, seconds: float) -> None:
        self.env = env
        self.name = name
        self.seconds = seconds
        self.microseconds = _in_microseconds(seconds)

    def error(self) -> CallTimeout:
        return CallTimeout(
            f"env {self.env} did not finish {self.name} within its soft_timeout of "
            f"{self.seconds:g} s, and was interrupted. The env lives on.",
            killed=False,
        )


def _in_microseconds(seconds: float) -> int:
    return math.ceil(min(seconds, _LONGEST_SECONDS) * 1e6)


class SoftLimiter:
    """One for all the envs of a worker."""

    def __init__(self, host: Host, is_shared: bool) -> None:
        self._host, self._is_shared = host, is_shared
        self._busy_seconds = 0.0  # For so long coroutines have kept each other from running.
        self._stragglers = Stragglers()

    def run(self, limit: Limit, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`. It or its coroutine raises `CallTimeout` once it passes `limit`."""
        sections: Any = self._host.sections
        try:
            value = sections.run(limit.env, limit.microseconds, function, args)
        except Overdue as overdue:
            raise limit.error() from overdue.__cause__
        if type(value) is CoroutineType:
            return self._await(_Call(limit, sections.processes.existing), value)
        return value

    def note_processes(self, env: int | None) -> None:
        """The new ones are `env`'s. `None` is for those of a task or thread, which may be any's."""
        cast(TimedSections, self._host.sections).processes.update(env)

    def _spared(self, call: _Call) -> list[int]:
        self.note_processes(None)
        if not self._is_shared:
            return call.older
        owners = cast(TimedSections, self._host.sections).processes.owners
        others = [pid for pid, env in owners.items() if env != call.limit.env]
        return [*call.older, *others, *(each for pid in others for each in descendants(pid))]

    def _run_slice(self, call: _Call, seconds: float, resume: Any, value: Any) -> Any:
        sections = cast(TimedSections, self._host.sections)
        sections.report_processes(self._spared(call))
        try:
            return sections.run(call.limit.env, _in_microseconds(seconds), resume, (value,))
        finally:
            sections.expect_new_processes()

    async def _await(self, call: _Call, inner: Coroutine[Any, Any, Any]) -> Any:
        try:
            value = await self._drive(call, inner)
        except BaseException as error:
            if type(error) is Overdue:
                raise call.limit.error() from error.__cause__
            if call.is_overdue and not self._host.is_from_outside(error):
                raise call.limit.error() from error
            raise
        if call.is_overdue:
            raise call.limit.error()
        return value

    @coroutine
    def _drive(self, call: _Call, inner: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await `inner`, with each slice between two of its waits as a timed section."""
        self._watch(call, self._clock())
        resume, value = inner.send, None
        try:
            while True:
                left = call.limit.seconds if call.is_overdue else call.limit.seconds - call.spent
                start, waited = monotonic(), self._seconds_in_caller()
                try:
                    seconds = max(left, _SHORTEST_SLICE)
                    call.waits_for = self._run_slice(call, seconds, resume, value)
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
        if (left := call.limit.seconds - call.spent) > 0 or not call.timer:
            call.timer = loop.call_later(min(left, _TICK_SECONDS), self._watch, call, now)
            return
        call.is_overdue = True
        if not (call.waits_for and call.waits_for.cancel()):
            call.cancel = asyncio.CancelledError()
        # In a shared worker, a background job that has lost its parent may be any env's.
        adopted = children(os.getppid()) if self._is_shared else []
        started = started_by(os.getpid(), os.getppid(), [*self._spared(call), *adopted])
        interrupt(started)
        self._stragglers.add(started)
        loop.call_later(GRACE_SECONDS + _TICK_SECONDS, self._stragglers.kill_overdue)


@dataclass
class _Call:
    """A call whose coroutine is being awaited."""

    limit: Limit
    older: list[int]  # The processes that it has not started.
    spent: float = 0.0
    is_overdue: bool = False
    timer: Any = None
    waits_for: Any = None
    cancel: BaseException | None = None  # To throw in, if what it waited for was done already.
