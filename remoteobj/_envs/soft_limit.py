"""A batch's `soft_timeout`, which limits each env's own call, however many envs share a worker.

While an env's code runs, only the caller can interrupt it: see `_host/timed_sections.py`. That is
all that a plain env needs.

An async env's call alternates between running and waiting, and other envs run while it waits. Each
stretch of running is a timed section. The waits are counted by a timer here, which cancels the
coroutine once the two add up to the limit. Time in which other envs keep it from running is free.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from functools import partial
from time import monotonic
from types import CoroutineType, coroutine
from typing import Any

from remoteobj._errors import CallTimeout
from remoteobj._host.host import Host
from remoteobj._host.timed_sections import Overdue, TimedSections
from remoteobj._system.command_processes import GRACE_SECONDS, Stragglers, started_by
from remoteobj._system.processes import children, descendants, interrupt

# An interrupt could break asyncio's own code, so a coroutine must really be blocking to get one.
_SHORTEST_SECTION_SECONDS = 0.25
_TICK_SECONDS = 0.025  # How often the timer of a waiting coroutine runs.
_LONGEST_SECONDS = 1e12  # In microseconds, this fits 64 bits.


class _Limit:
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


@dataclass
class _AsyncCall:
    """A call whose coroutine is being awaited."""

    limit: _Limit
    older_processes: list[int]  # These existed before the call, so it has not started them.
    seconds_spent: float = 0.0
    is_overdue: bool = False  # The timer has cancelled it.
    timer: Any = None
    waits_for: Any = None  # The future that the coroutine is waiting for.
    # To throw into the coroutine, if that future was done already and could not be cancelled.
    cancellation: BaseException | None = None


class SoftLimiter:
    """Enforces the soft timeouts of a shard. It `is_shared` if that has more than one env."""

    def __init__(self, host: Host, is_shared: bool) -> None:
        self._host = host
        self._is_shared = is_shared
        self._running_seconds = 0.0  # The sum of all the sections of coroutines.
        self._stragglers = Stragglers()

    def limited(
        self, function: Callable[..., Any], env: int, name: str, seconds: float
    ) -> Callable[..., Any]:
        """`function`, but it or its coroutine raises `CallTimeout` once it has taken `seconds`.

        `name` is what the error calls it. Pass it only positional arguments.
        """
        if seconds == math.inf:
            return function
        return partial(self._run, _Limit(env, name, seconds), function)

    def assign_new_processes(self, env: int | None) -> None:
        """Record that the worker's new processes are `env`'s, so that no other's timeout ends them.

        `None` is for those of a task or a thread, which may belong to any env.
        """
        self._sections().processes.update(env)

    def _sections(self) -> TimedSections:
        """They are looked up each time, because a snapshot's copy gets new ones."""
        sections = self._host.sections
        assert sections is not None  # A soft timeout is refused wherever a host has none.
        return sections

    def _run(self, limit: _Limit, function: Callable[..., Any], *args: Any) -> Any:
        sections = self._host.sections  # Hot path: this is `_sections`, without the call.
        assert sections is not None
        try:
            value = sections.run(limit.env, limit.microseconds, function, args)
        except Overdue as overdue:
            raise limit.error() from overdue.__cause__
        if type(value) is CoroutineType:
            return self._await(_AsyncCall(limit, sections.processes.existing), value)
        return value

    async def _await(self, call: _AsyncCall, inner: Coroutine[Any, Any, Any]) -> Any:
        """Await `inner`. If it is overdue, raise `CallTimeout`, however it takes being stopped."""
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
    def _drive(self, call: _AsyncCall, inner: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Do what `await inner` does, with a timed section between each two of its waits."""
        self._tick(call, self._waiting_clock())
        resume: Callable[[Any], Any] = inner.send
        value = None
        try:
            while True:
                try:
                    call.waits_for = self._run_section(call, resume, value)
                except StopIteration as stop:
                    return stop.value
                try:
                    value = yield call.waits_for
                    resume = inner.send
                except BaseException as error:
                    value = error
                    resume = inner.throw
                if call.cancellation:
                    value = call.cancellation
                    resume = inner.throw
                    call.cancellation = None
        finally:
            call.timer.cancel()

    def _run_section(self, call: _AsyncCall, resume: Callable[[Any], Any], value: Any) -> Any:
        """Run the coroutine until its next wait, and count the time that this takes."""
        seconds = call.limit.seconds  # An overdue call gets its whole limit again, to clean up.
        if not call.is_overdue:
            seconds -= call.seconds_spent
        microseconds = _in_microseconds(max(seconds, _SHORTEST_SECTION_SECONDS))
        sections = self._sections()
        start = monotonic()
        in_caller_before = self._seconds_in_caller()
        try:
            sections.report_processes(self._processes_of_others(call))
            return sections.run(call.limit.env, microseconds, resume, (value,))
        finally:
            sections.expect_new_processes()
            took = monotonic() - start
            self._running_seconds += took
            if took > _SHORTEST_SECTION_SECONDS:  # The whole job may have been suspended.
                took -= self._host.paused_seconds(start)
            call.seconds_spent += took - (self._seconds_in_caller() - in_caller_before)

    def _tick(self, call: _AsyncCall, last_tick: float) -> None:
        """Count the time that the call has waited, and cancel it once it has none left."""
        import asyncio  # Importing it is slow, and only an async env needs it.

        loop = asyncio.get_running_loop()
        now = self._waiting_clock()
        # A late tick means that the whole loop was held up, which is not this env's doing.
        call.seconds_spent += min(now - last_tick, 2 * _TICK_SECONDS)
        seconds_left = call.limit.seconds - call.seconds_spent
        if seconds_left > 0 or not call.timer:
            call.timer = loop.call_later(min(seconds_left, _TICK_SECONDS), self._tick, call, now)
            return
        call.is_overdue = True
        was_cancelled = call.waits_for and call.waits_for.cancel()
        if not was_cancelled:
            call.cancellation = asyncio.CancelledError()
        self._interrupt_processes(call)
        loop.call_later(GRACE_SECONDS + _TICK_SECONDS, self._stragglers.kill_overdue)

    def _interrupt_processes(self, call: _AsyncCall) -> None:
        """Interrupt the processes that an overdue call has started."""
        supervisor = os.getppid()
        # In a shared worker, a background job that has lost its parent may be any env's.
        orphans = children(supervisor) if self._is_shared else []
        started = started_by(os.getpid(), supervisor, [*self._processes_of_others(call), *orphans])
        interrupt(started)
        self._stragglers.add(started)

    def _processes_of_others(self, call: _AsyncCall) -> list[int]:
        """The processes that must not be interrupted if this call passes its limit."""
        self.assign_new_processes(None)
        if not self._is_shared:
            return call.older_processes
        owners = self._sections().processes.owners
        others = [pid for pid, env in owners.items() if env != call.limit.env]
        their_descendants = [descendant for pid in others for descendant in descendants(pid)]
        return [*call.older_processes, *others, *their_descendants]

    def _seconds_in_caller(self) -> float:
        """How long the worker has waited for lent objects in all, which no limit counts."""
        return self._host.caller.waited_seconds if self._host.caller else 0.0

    def _waiting_clock(self) -> float:
        """A clock that stands still during sections, which each call counts for itself."""
        return monotonic() - self._running_seconds


def _in_microseconds(seconds: float) -> int:
    return math.ceil(min(seconds, _LONGEST_SECONDS) * 1e6)
