"""The errors that remoteobj itself raises. An object's own exceptions keep their own classes."""

from __future__ import annotations

from collections.abc import Iterable


class RemoteObjError(Exception):
    """The base class of remoteobj's own errors.

    An exception that your object or env raises is not wrapped in one of these. It reaches you with
    its own class, unless it has to become a `RemoteError`.
    """


class WorkerDied(RemoteObjError):
    """A worker crashed, exited or was killed while it was still needed.

    The state of its object or envs is lost. To go on, call `proxy.restart()` or `batch.recycle()`,
    or pass `on_crash="restart"` to have that done for you.

    Attributes:
        exitcode: The exit code of the worker's process. It is the negated number of the signal if a
            signal ended the process, and `None` if it is not known.
        ids: The ids of the envs that the worker had. The list is empty for a proxy or a pool.
    """

    def __init__(self, message: str, exitcode: int | None = None, ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.exitcode = exitcode
        self.ids = list(ids)


class CallTimeout(RemoteObjError):
    """A command, or the start or the closing of a worker, passed its time limit.

    This is not a `TimeoutError`. You get a `TimeoutError` when you merely stop waiting, and the
    reply can still come. After a `CallTimeout` the reply will never come.

    Attributes:
        killed: Whether the worker was killed. If so, go on as after `WorkerDied`. It is `False`
            after a `soft_timeout` that only interrupted the command, so that the object lives on.
    """

    def __init__(self, *args: object, killed: bool = True) -> None:
        super().__init__(*args)
        self.killed = killed


class CallCancelled(RemoteObjError):
    """You cancelled the command, so it either never began or was interrupted.

    The object lives on. An interrupted command may have done a part of its work.
    """


class SerializationError(RemoteObjError):
    """A value could not be pickled or unpickled on its way to or from a worker.

    Only that command has failed, and the object lives on. If the value was the command's result,
    then the command did run. To avoid pickling, leave a result in the worker with `live` or `ref`,
    or pass an argument with `lend`.
    """


class RemoteError(RemoteObjError):
    """Takes the place of a worker's exception that cannot be raised here with its own class.

    That happens if the exception cannot be rebuilt in your process, or if it is a `SystemExit`. The
    message names the original class. The error is also an instance of that class's built-in bases,
    such as `KeyError`, so the same `except` clause still catches it.
    """


class ClosedError(RemoteObjError):
    """You have used something that has ended. The message says what, and you need a new one.

    A proxy, pool or batch may be closed, or may belong to the process that yours was forked from. A
    reference, stream or live value ends when its worker is restarted, and a loan ends with its
    command. `close` also raises this error if it had to drop commands that had not finished.
    """


for _error in RemoteObjError, *RemoteObjError.__subclasses__():
    _error.__module__ = "remoteobj"  # Tracebacks then show the name to import.
