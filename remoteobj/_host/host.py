"""Holds one object and runs commands on it. Every backend puts a `Host` in its worker."""

import os
from typing import Any

from remoteobj._host.paths import get_path, has_path, set_path
from remoteobj._wire.exceptions import Failure
from remoteobj._wire.serialize import Packet, dumps, loads

# Verb, path, arguments, keyword arguments.
Command = tuple[str, str, tuple[Any, ...], dict[str, Any]]

CLOSE: Command = ("close", "close", (), {})


class Interrupted(BaseException):
    """Raised in a worker that is being closed, to end the command that it is running."""


def run(obj: Any, command: Command) -> Any:
    verb, path, args, kwargs = command
    if verb == "call":
        return get_path(obj, path)(*args, **kwargs)
    if verb == "get":
        return get_path(obj, path)
    if verb == "set":
        return set_path(obj, path, *args)
    if verb == "hasattr":
        return has_path(obj, path)
    return args[0](obj, *args[1:], **kwargs)


def close_object(obj: Any) -> None:
    if has_path(obj, "close") and callable(close := get_path(obj, "close")):
        close()


def describe(verb: str, path: str) -> str:
    """A command as error messages name it."""
    if verb == "build":
        return "start-up"
    return f"{path}()" if verb in ("call", "close") else f"{verb}({path})"


def escapes(local: bool) -> type[BaseException]:
    """The one exception that is meant for the process, and so is never a command's result."""
    return KeyboardInterrupt if local else Interrupted


class Host:
    """The first command builds the object and returns the pid. Once `finished`, a worker ends."""

    def __init__(self, local: bool = False) -> None:
        self.finished = False
        self._escapes = escapes(local)
        self._built = False
        self._obj: Any = None

    def execute(self, command: Command) -> Any:
        """Return the command's result, or a `Failure`."""
        try:
            if command[0] == "close":
                return self.close()
            if self._built:
                return run(self._obj, command)
            self._obj, self._built = command[2][0](), True
            return os.getpid()
        except self._escapes:
            raise
        except BaseException as error:
            self.finished |= not self._built
            return Failure(error)

    def answer(self, request: Packet) -> Packet:
        """`execute`, from packet to packet."""
        attempt = "unpickle the arguments"
        try:
            result = self.execute(loads(request))
            attempt = "pickle the result"
            return dumps(result)
        except self._escapes:
            raise
        except BaseException as error:
            self.finished |= not self._built
            return dumps(Failure(error, attempt))

    def close(self) -> None:
        self.finished = True
        obj, self._obj = self._obj, None
        close_object(obj)
