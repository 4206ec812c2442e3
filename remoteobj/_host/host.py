"""Holds one object and runs commands on it. Every backend puts a `Host` in its worker.

A command is a verb, a dotted path, arguments and keyword arguments.
"""

import os
from typing import Any, Literal

from remoteobj._host.log_capture import LogCapture, Noticed
from remoteobj._host.paths import get_path, has_path, set_path
from remoteobj._wire.exceptions import Failure
from remoteobj._wire.serialize import Packet, dumps, loads

Verb = Literal["build", "call", "get", "set", "hasattr", "apply", "close"]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

CLOSING_ID = 0  # A message with this id says that an interrupted worker is closing its object.


class Interrupted(BaseException):
    """Raised in a worker that is being closed, to end the command that it is running."""


def run(obj: Any, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
    if verb == "call":
        return get_path(obj, path)(*args, **kwargs)
    if verb == "get":
        return get_path(obj, path)
    if verb == "set":
        return set_path(obj, path, *args)
    if verb == "hasattr":
        return has_path(obj, path)
    function, *others = args
    return function(obj, *others, **kwargs)


def close_object(obj: Any) -> None:
    if has_path(obj, "close") and callable(close := get_path(obj, "close")):
        close()


def describe(verb: Verb, path: str) -> str:
    """A command as error messages name it."""
    if verb == "build":
        return "start-up"
    return f"{path}()" if verb in ("call", "close") else f"{verb}({path})"


def interruption(in_caller: bool) -> type[BaseException]:
    """The one exception that is meant for the process, and so is never a command's result."""
    return KeyboardInterrupt if in_caller else Interrupted


class Host:
    """The first command builds the object and returns the pid. Once `finished`, a worker ends.

    A host in the caller's own process has no `logs`.
    """

    def __init__(self, logs: LogCapture | None = None) -> None:
        self.finished = False
        self._logs, self._interruption = logs, interruption(in_caller=logs is None)
        if logs:
            logs.install()
        self._built = False
        self._obj: Any = None

    def execute(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
        """Return the command's result, or a `Failure`."""
        try:
            if verb == "close":
                return self.close()
            if self._built:
                return run(self._obj, verb, path, args, kwargs)
            (factory,) = args
            self._obj, self._built = factory(), True
            return os.getpid()
        except self._interruption:
            raise
        except BaseException as error:
            self.finished |= not self._built
            return Failure(error)

    def answer(self, request: Packet) -> Packet:
        """`execute`, from packet to packet."""
        logs, attempt, notices = self._logs, "unpickle the arguments", []
        assert logs is not None
        try:
            verb, path, args, kwargs, logger_settings = loads(request)
            if logger_settings:
                logs.configure(logger_settings)
            result = self.execute(verb, path, args, kwargs)
            attempt = "pickle the result"
            if logs.has_notices:
                result = Noticed(notices := logs.take_notices(), result)
            return dumps(result)
        except self._interruption:
            raise
        except BaseException as error:
            self.finished |= not self._built
            return dumps(Noticed(notices + logs.take_notices(), Failure(error, attempt)))

    def close(self) -> None:
        self.finished = True
        obj, self._obj = self._obj, None
        close_object(obj)
