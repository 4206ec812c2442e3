"""The errors that remoteobj itself raises."""

from __future__ import annotations

from collections.abc import Iterable


class RemoteObjError(Exception):
    """Base class of remoteobj's own errors."""


class WorkerDied(RemoteObjError):
    """A worker ended while it was still needed.

    `exitcode` is negative for a signal and `None` when unknown. `ids` lists the worker's envs.
    """

    def __init__(self, message: str, exitcode: int | None = None, ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.exitcode = exitcode
        self.ids = list(ids)


class CallTimeout(RemoteObjError):
    """A command or a start-up passed its time limit.

    `killed` says whether its worker was killed. It is `False` after a `soft_timeout`, which only
    interrupts the command, so that the object lives on.

    Not a `TimeoutError`: that one means "not yet", and this one "never".
    """

    def __init__(self, *args: object, killed: bool = True) -> None:
        super().__init__(*args)
        self.killed = killed


class CallCancelled(RemoteObjError):
    """The command was cancelled: it never began, or it was interrupted. The object lives on."""


class SerializationError(RemoteObjError):
    """A value could not be pickled or unpickled. Only that command failed."""


class RemoteError(RemoteObjError):
    """Stands in for an exception that cannot be raised in the caller as its own type.

    It is also an instance of that exception's built-in bases, such as `KeyError`.
    """


class ClosedError(RemoteObjError):
    """The proxy or batch is closed, or belongs to another process; or a reference has ended."""


for _error in RemoteObjError, *RemoteObjError.__subclasses__():
    _error.__module__ = "remoteobj"  # Tracebacks then show the name to import.
