"""Explains to the user why a process has ended before it answered.

A call that is LOST gets one of three errors:

- `CallTimeout`, if the caller killed the process because this very call took too long.
- `ClosedError`, if the process was being closed. `connection.py` makes that one.
- `WorkerDied` otherwise. It says whether the call had begun, and so may have had effects.
"""

from remoteobj._errors import CallTimeout, WorkerDied
from remoteobj._workers.backend import ExitInfo
from remoteobj._workers.call import BaseCall
from remoteobj._workers.connection import Connection
from remoteobj._workers.shutdown import Shutdown


class Loss:
    """What the caller knows about the end of one process, beyond the transport's `ExitInfo`."""

    def __init__(self) -> None:
        self.reason = ""  # Why the process is ending, if the caller knows better than the backend.
        self.timeout_message = ""  # Set if the process is killed for passing a time limit.
        # These two are set when the process is gone.
        self.fatal_id: int | None = None  # The id of the oldest call that had no reply.
        self.last_begun = 0  # No call with a higher id has begun.

    def record_timeout(
        self, connection: Connection, call: BaseCall, limit: float, advice: str
    ) -> None:
        name = connection.describe()
        message = f"{name} did not finish {call} within {limit:g} s and was killed."
        self.reason = f"{call} had passed its time limit"
        self.timeout_message = f"{message} {advice}".rstrip()

    def has_timed_out(self, call: BaseCall) -> bool:
        """Return whether the process was killed for this call, which was sent to it."""
        return bool(self.timeout_message) and call.id == self.fatal_id

    def error_for(self, connection: Connection, exit: ExitInfo, call: BaseCall) -> Exception | None:
        """Return the error for a lost call, or `None` if the process was merely closed."""
        was_sent = call.connection is connection
        if was_sent and self.has_timed_out(call):
            return CallTimeout(self.timeout_message + _stack_of(exit))
        if connection.ending or exit.is_intended:
            return None
        when = self._when(exit, call) if was_sent else "before"
        message = self._sentence(connection, exit, f"{when} {call}")
        message = f"{message} {advice_after(connection, call)}".rstrip()
        return WorkerDied(message + _stack_of(exit), exit.exitcode, connection.label.ids)

    def error_for_close(
        self, connection: Connection, exit: ExitInfo, shutdown: Shutdown
    ) -> Exception | None:
        """Return the error for an object whose `close` never returned, if the user needs one."""
        if shutdown.was_slow_to_close:
            return CallTimeout(
                f"{connection.describe()} did not close in time and was killed: the object's "
                f"close() had {shutdown.close_seconds:g} s. Pass a longer close(timeout=)"
            )
        had_object = connection.pid is not None and not connection.has_failed_to_start
        was_our_doing = shutdown.was_interrupted or exit.is_intended
        if connection.is_loss_known or was_our_doing or not had_object:
            return None
        message = self._sentence(connection, exit, "before its object was closed")
        return WorkerDied(message + _stack_of(exit), exit.exitcode, connection.label.ids)

    def _when(self, exit: ExitInfo, call: BaseCall) -> str:
        """Return when the process ended, relative to a call that was sent to it."""
        if call.id == self.fatal_id:
            return "during"
        if call.id > self.last_begun:
            return "before"
        return "before or during" if exit.loses_replies else "during"

    def _sentence(self, connection: Connection, exit: ExitInfo, when: str) -> str:
        sentence = f"{connection.describe()} {exit.event} {when}"
        reason = self.reason or exit.reason
        return f"{sentence}; {reason}." if reason else f"{sentence}."


def advice_after(connection: Connection, call: BaseCall) -> str:
    """Return what the user can do about the lost worker: nothing, if it is replaced anyway."""
    is_about_to_be_killed = connection.exit is None
    if connection.is_loss_expected or (call.may_crash and is_about_to_be_killed):
        return ""
    if call.verb == "build":  # A restart would only run the same factory again.
        return ""
    return connection.label.advice


def _stack_of(exit: ExitInfo) -> str:
    return f"\nIts Python stack was:\n{exit.stack}" if exit.stack else ""
