"""Ends one process in bounded time, however stuck it is.

A process that is told to close goes through the states FINISHING, INTERRUPTED, CLOSING and KILLING,
which `connection.py` draws. Each state has a deadline, and when that passes, the next state is more
forceful. Like all else, this moves on only while somebody polls.
"""

import logging
import math
from time import monotonic

from remoteobj._host.verbs import STARTUP_VERBS
from remoteobj._workers.backend import Transport
from remoteobj._workers.connection import FINISH_SECONDS, CloseLimits, Connection, State

log = logging.getLogger("remoteobj")

# How long each state may last. For FINISHING, that is `FINISH_SECONDS`.
_INTERRUPT_SECONDS = 3.0
_CLOSE_SECONDS = 60.0
_KILL_SECONDS = 1.0


class Shutdown:
    """Moves one connection through the states in which its process is ending.

    The connection is passed to each method, for the same reason as in `TimeLimits`.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.deadline = math.inf  # When the present state is over. Infinite until the end begins.
        self.close_seconds = _CLOSE_SECONDS
        self.was_interrupted = False  # Whether its commands were interrupted for delaying the end.
        self.was_slow_to_close = False  # Whether it was killed in the object's own `close`.

    def begin(self, connection: Connection, limits: CloseLimits) -> None:
        """Start the clock, once "close" has been sent. A later call can change `limits.close`."""
        if limits.close is not None:
            self.close_seconds = limits.close
            if connection.state is State.CLOSING:
                self.deadline = monotonic() + limits.close
        if connection.state in (State.STARTING, State.RUNNING):
            seconds = FINISH_SECONDS if limits.commands is None else limits.commands
            self._enter(connection, State.FINISHING, seconds)
            self._enter_closing_if_idle(connection)

    def abort(self, connection: Connection) -> None:
        """Skip to KILLING, in a way that records the worker's stack."""
        self._enter(connection, State.KILLING, _KILL_SECONDS)
        self._transport.abort()

    def on_closing_report(self, connection: Connection) -> None:
        """The interrupted worker has dropped its commands, and is closing its object."""
        if connection.state is State.INTERRUPTED:
            self._enter(connection, State.CLOSING, self.close_seconds)

    def advance(self, connection: Connection, is_close_unanswered: bool) -> None:
        """Go to the next state if it is time. Raise EOFError to give a killed process up."""
        self._enter_closing_if_idle(connection)
        if connection.state is State.FINISHING and _is_starting_for_futures(connection):
            self._enter(connection, State.FINISHING, FINISH_SECONDS)  # Their time has not begun.
        if monotonic() < self.deadline:
            return
        if connection.state is State.FINISHING:
            self.was_interrupted = True
            self._transport.interrupt()
            self._enter(connection, State.INTERRUPTED, _INTERRUPT_SECONDS)
        elif connection.state is State.KILLING:
            self._transport.kill()
            raise EOFError
        elif not self._transport.has_ended():
            self.was_slow_to_close = is_close_unanswered and not self.was_interrupted
            if not self.was_slow_to_close:  # Otherwise the user's `close` raises an error for it.
                log.warning("%s did not close in time and was killed", connection.label.name)
            self._transport.kill()
            self._enter(connection, State.KILLING, _KILL_SECONDS)

    def _enter_closing_if_idle(self, connection: Connection) -> None:
        is_past_commands = not connection.pending or connection.pending[0].verb == "close"
        if is_past_commands and connection.state in (State.FINISHING, State.INTERRUPTED):
            self._enter(connection, State.CLOSING, self.close_seconds)

    def _enter(self, connection: Connection, state: State, seconds: float) -> None:
        # Ctrl-C: no call may come between the two stores, or a state would have a wrong deadline.
        self.deadline = monotonic() + seconds
        connection.state = state


def _is_starting_for_futures(connection: Connection) -> bool:
    """Return whether the object is still being built, with calls behind it that the user awaits."""
    pending = connection.pending
    return pending[0].verb in STARTUP_VERBS and any(call.is_owed() for call in pending)
