"""Runs the user's code in such a way that the caller can interrupt it safely.

The caller interrupts a worker with one of two signals, whose handlers are here:

- The *close signal* makes the worker drop whatever it is doing and close. It raises `Interrupted`.
- The *cancel signal* stops one command, or one env's call that has passed its soft timeout. It
  raises `Cancelled`, but only while the user's code is running.

An exception in the middle of asyncio's own code could make the event loop lose a task. So while
coroutines are being awaited, both handlers first ask the `EventLoop` to act at a safe point. That
is why awaiting is in this module too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from types import CoroutineType, FrameType
from typing import TYPE_CHECKING, Any

from remoteobj._wire.exceptions import began_as_ctrl_c, came_by_signal

if TYPE_CHECKING:
    from remoteobj._host.cancels import CancelReader
    from remoteobj._host.event_loop import EventLoop
    from remoteobj._host.lasting_task import CoroutineRun
    from remoteobj._host.timed_sections import TimedSections


class Interrupted(BaseException):
    """Raised in a worker that is being closed, to end the command that it is running."""


class Cancelled(KeyboardInterrupt):
    """Raised in a command that its caller has cancelled."""


class CodeRunner:
    """The base class of `Host`: the object's context, its event loop and the signal handlers."""

    def __init__(self, in_caller: bool) -> None:
        self.in_caller = in_caller  # The object is in the caller's own process.
        self.finished = False  # The worker is to end, and runs no further command.
        self.loop: EventLoop | None = None  # Made for the first coroutine.

        # These two exist only if the backend shares memory with the caller.
        self._cancels: CancelReader | None = None
        self.sections: TimedSections | None = None

        # The id of the running command, while a cancel signal may interrupt it. Otherwise 0.
        self._cancellable_id = 0
        self._is_awaiting = False

        # The object's code runs in this context, except for plain methods in the caller.
        self._context = copy_context()
        # `enter(function, *args)` calls a function of the object's in the right context.
        self.enter: Callable[..., Any]
        # The one exception that is meant for the process, and so is never a command's result.
        self.interruption: type[BaseException]
        if in_caller:
            self.enter = _call_directly
            self.interruption = KeyboardInterrupt
        else:
            self.enter = self._context.run
            self.interruption = Interrupted

    def awaited(self, value: Any, context: Context | None = None) -> Any:
        """Return `value`; or, if it is a coroutine, await it and return its result.

        The coroutine runs in `context`, which by default is the object's.
        """
        if type(value) is not CoroutineType:
            return value
        if context is None:
            context = self._context
        (run,) = self.await_all([(context, value)])
        if run.error is not None:
            raise run.error
        return run.value

    def await_all(self, work: Sequence[tuple[Context, Any]]) -> list[CoroutineRun]:
        """Await some coroutines together, each in its context. No context may be entered now."""
        try:
            self._is_awaiting = True
            if self.loop is None:
                from remoteobj._host.event_loop import EventLoop  # Importing asyncio is slow.

                self.loop = EventLoop(self)
            return self.loop.run(work)
        finally:
            self._is_awaiting = False

    def on_close_signal(self, frame: FrameType | None) -> None:
        """Interrupt whatever the worker is doing, so that it closes. Only the first signal acts."""
        if self.finished:
            return
        self.finished = True
        if self.loop and self.loop.defer(Interrupted(), frame):
            return
        raise Interrupted

    def on_cancel_signal(self, frame: FrameType | None) -> None:
        """Interrupt the running section or command, once, if the caller has cancelled it."""
        sections = self.sections
        cancels = self._cancels
        if sections is None or cancels is None:
            return
        if sections.running_id and cancels.is_cancelled(sections.running_id):
            sections.running_id = 0
            raise Cancelled

        if not self._cancellable_id:
            return
        if self._is_awaiting and not (self.loop and self.loop.busy):
            return  # Setting up the loop must not be cut short. The loop then calls this again.
        if not cancels.is_cancelled(self._cancellable_id):
            return
        if self.loop and self.loop.cancel_soon(frame, self._ignore_further_cancels):
            return
        self._ignore_further_cancels()
        raise Cancelled

    def _ignore_further_cancels(self) -> None:
        """The caller repeats its signal, which must not interrupt the command's clean-up."""
        self._cancellable_id = 0

    def _is_overdue(self, section_id: int) -> bool:
        """Return whether the caller stopped a section that has just ended, for its soft timeout.

        If the worker is closing or the whole command is cancelled too, that takes precedence.
        """
        assert self._cancels is not None
        if not self._cancels.was_stopped(section_id) or self.finished:
            return False
        return not (self._cancellable_id and self._cancels.is_cancelled(self._cancellable_id))

    def is_from_outside(self, error: BaseException) -> bool:
        """Return whether `error` was sent to stop the user's code, and not raised by that code."""
        if self.in_caller and began_as_ctrl_c(error):
            return True
        if isinstance(error, Exception):
            return False
        if isinstance(error, (Interrupted, Cancelled, GeneratorExit)):
            return True
        if self.loop and self.loop.is_cancelling():
            return True
        return self.in_caller and came_by_signal(error)


def _call_directly(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`operator.call`, which Python 3.9 lacks."""
    return function(*args, **kwargs)
