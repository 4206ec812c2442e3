"""Holds one object and runs commands on it. Every backend puts a `Host` in its worker."""

from __future__ import annotations

import io
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from functools import partial
from types import CoroutineType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from remoteobj._errors import CallCancelled, ClosedError
from remoteobj._host.caller import CallerLine
from remoteobj._host.live import Outcome, keep_whole
from remoteobj._host.parts import Parts
from remoteobj._host.refs import RefTable
from remoteobj._host.running import running
from remoteobj._host.verbs import Args, Kwargs, Verb, call_itself, close_object, run
from remoteobj._logs.capture import LogCapture, LogSettings, Noticed
from remoteobj._wire.exceptions import Failure, began_as_ctrl_c, came_by_signal
from remoteobj._wire.serialize import PICKLING_ERRORS, Packet, Sealed, dumps, loads, unseal

if TYPE_CHECKING:
    from remoteobj._host.event_loop import EventLoop
    from remoteobj._host.lasting_task import Job

log = logging.getLogger("remoteobj")

_OWN_VERBS = frozenset(["build", "setup", "copy", "close"])


class Interrupted(BaseException):
    """Raised in a worker that is being closed, to end the command that it is running."""


class Cancelled(KeyboardInterrupt):
    """Raised in a command that its caller has cancelled."""


class Built(NamedTuple):
    """The reply to the first command."""

    pid: int
    class_name: str


class Skipped:
    """This class is the reply to a command that was withdrawn, and has not run."""


class Posts(Protocol):
    """What the caller has said of its commands since sending them: see `_host/cancels.py`."""

    record: memoryview

    def begin(self, call_id: int) -> bool: ...

    def was_stopped(self, part_id: int) -> bool: ...

    def is_cancelled(self, call_id: int) -> bool: ...


class Listener(Protocol):
    """Takes work that comes by another way than a message."""

    def fileno(self, commands: int) -> int:
        """A descriptor that is readable when there is such work, or `commands` is readable."""

    def listen(self, commands: int, seconds: float | None) -> bool:
        """Work as it comes, until `commands` is readable, and return whether it is.

        With an event loop to run, return after one piece of work, or after `seconds`.
        """

    def descriptors(self) -> list[int]: ...

    def close(self) -> None: ...


def resolve(number: int) -> Any:
    """What a reference unpickles as. The worker's own object has its pid, negated."""
    if (host := running.host) is None:
        raise TypeError("a reference can only be an argument of a command to its own worker")
    return host.obj if number == -os.getpid() else host.refs[number]


def repeat_broadcast(obj: Any, broadcast: Sealed) -> Any:
    """Give a pool's new object a call that the others have had."""
    try:
        command = unseal(broadcast)
    except ReferenceError:
        log.warning("a broadcast that held a reference was not repeated after a restart")
        return None
    result = run(obj, "call", *command)
    return _discarding(result) if type(result) is CoroutineType else None


async def _discarding(coroutine: Any) -> None:
    await coroutine


class Host:
    """The first command builds the object. Once `finished`, a worker ends.

    A host in the caller's own process has no `logs`.
    """

    def __init__(self, logs: LogCapture | None = None) -> None:
        self.finished = False
        self.is_spent = False  # It is to be recycled, and runs no further command but "close".
        self.depth = 0  # Commands under way in the caller: two, if a signal handler has sent one.
        self.listener: Listener | None = None
        self.caller: CallerLine | None = None  # If a backend can ask the caller things.
        self.refs = RefTable()
        self.loop: EventLoop | None = None
        self.is_cancelled: Callable[[int], bool] | None = None  # By call id, if a backend can tell.
        self.parts: Parts | None = None  # Likewise.
        self._begin: Callable[[int], bool] | None = None
        # For how long the whole job has been suspended since a moment, if a backend can tell.
        self.paused_seconds: Callable[[float], float] = lambda since: 0.0
        self.copy: Callable[..., int] | None = None  # Forks the worker, if a backend can.
        self.is_last_copy: Callable[[], bool] = lambda: True  # Asked only when closing.
        self.after_reply: list[Callable[[], None]] = []  # Work that the caller need not wait for.
        # The one exception that is meant for the process, and so is never a command's result.
        self.interruption = KeyboardInterrupt if logs is None else Interrupted
        self.logs, self._in_caller = logs, logs is None
        self.obj: Any = None
        # The object's code runs in this context, except for plain methods in the caller.
        self._context = copy_context()
        self.enter: Callable[..., Any] = call_itself if logs is None else self._context.run
        self._is_built = False
        self._cancellable_id = 0  # That of the command, while the object's own code is running.
        self._is_awaiting = False
        if logs:
            logs.install()
            running.host = self

    def follow(self, posts: Posts) -> None:
        self.is_cancelled = posts.is_cancelled
        self._begin = posts.begin
        if self.parts:  # This is a copy, and those were its source's.
            self.parts.processes.close()
        self.parts = Parts(posts.record, partial(self._is_overdue, posts), self._tell_spared)

    def _tell_spared(self, pids: list[int]) -> None:
        assert self.caller is not None
        self.caller.tell_spared(pids)

    def answer(self, request: Packet, call_id: int = 0) -> Packet:
        """`execute`, from packet to packet."""
        logs, attempt = self.logs, "unpickle the arguments"
        notices: list[bytes] | None = None  # Empty if they have all gone ahead.
        assert logs is not None
        try:
            if self._begin and not self._begin(call_id):
                return dumps(Skipped)
            verb, path, (args, kwargs), settings, target, keep, is_soft = loads(request)
            if self.parts and is_soft:
                self.parts.spare_existing()
            elif self.parts:
                self.parts.expect_new_processes()
            if settings:
                logs.configure(LogSettings(*settings))
            result = self.execute(verb, path, args, kwargs, target, keep, call_id)
            attempt = "pickle the result"
            if logs.has_notices:
                notices = logs.take_notices()
            if verb == "next":
                return self._pack_item(result, notices, keep)
            return dumps(result if notices is None else Noticed(notices, result))
        except self.interruption:
            raise
        except BaseException as error:
            self.finished |= not self._is_built
            return dumps(Noticed((notices or []) + logs.take_notices(), Failure(error, attempt)))

    def execute(
        self,
        verb: Verb,
        path: str,
        args: Args,
        kwargs: Kwargs,
        target: int = 0,
        keep: int = 0,
        call_id: int = 0,
    ) -> Any:
        """Return the command's result, or a `Failure`.

        `target` is the number of a kept object to run it on. `keep` is one for the result, which
        "ref" and "stream" always keep. Other commands keep only what they cannot copy.
        """
        try:
            if verb in _OWN_VERBS or self.is_spent:
                return self._run_own(verb, args)
            result = None
            try:
                self._cancellable_id = call_id
                if self.is_cancelled and self.is_cancelled(call_id):
                    return Failure(CallCancelled("the command was cancelled before it began"))
                if target:
                    result = self.enter(self._run_on_kept, target, verb, path, args, kwargs)
                elif verb == "release":
                    return self.refs.release(args)
                else:
                    result = self.enter(run, self.obj, verb, path, args, kwargs)
                # A plain command in the caller leaves its coroutine to the caller's own loop.
                if type(result) is CoroutineType and (keep or verb == "end" or not self._in_caller):
                    result = self.awaited(result)
                return self.kept_if_asked(verb, result, keep) if keep else result
            except Cancelled:
                if type(result) is CoroutineType:  # Or it would warn, in some later command.
                    result.close()
                raise
            finally:
                self._cancellable_id = 0
        except self.interruption:
            raise
        except BaseException as error:
            self.finished |= verb in ("build", "setup")
            return Failure(error)

    def heed_close(self, frame: FrameType | None) -> None:
        """For a signal handler: interrupt whatever the worker is doing, once, so that it closes."""
        if not self.finished:
            self.finished = True
            if not (self.loop and self.loop.defer(Interrupted(), frame)):
                raise Interrupted

    def heed_cancel(self, frame: FrameType | None) -> None:
        """For a signal handler: interrupt the running command, once, if it is a cancelled one."""
        if not (self.parts and self.is_cancelled):
            return
        if self.parts.running_id and self.is_cancelled(self.parts.running_id):
            self.parts.running_id = 0
            raise Cancelled
        if not self._cancellable_id:
            return
        if self._is_awaiting and not (self.loop and self.loop.busy):
            return  # Setting up the loop must not be cut short. It asks again.
        if self.is_cancelled(self._cancellable_id):
            note_heeded = partial(setattr, self, "_cancellable_id", 0)
            if not (self.loop and self.loop.cancel_soon(frame, note_heeded)):
                note_heeded()
                raise Cancelled

    def _is_overdue(self, posts: Posts, part_id: int) -> bool:
        """Closing the worker, or cancelling the command, counts for more than a part's limit."""
        if not posts.was_stopped(part_id) or self.finished:
            return False
        return not (self._cancellable_id and posts.is_cancelled(self._cancellable_id))

    def awaited(self, value: Any, context: Context | None = None) -> Any:
        """`value`; or, if it is a coroutine, its result. By default, it is the object's own."""
        if type(value) is not CoroutineType:
            return value
        (job,) = self.await_all([(self._context if context is None else context, value)])
        if job.error is not None:
            raise job.error
        return job.value

    def await_all(self, work: Sequence[tuple[Context, Any]]) -> list[Job]:
        """See `EventLoop.run`. None of the contexts may be entered now."""
        try:
            self._is_awaiting = True
            if self.loop is None:
                from remoteobj._host.event_loop import EventLoop  # Importing asyncio is slow.

                self.loop = EventLoop(self._in_caller, self)
            return self.loop.run(work)
        finally:
            self._is_awaiting = False

    def is_from_outside(self, error: BaseException) -> bool:
        """Whether it was sent to stop the object's code, and that did not raise it by itself."""
        if self._in_caller and began_as_ctrl_c(error):
            return True
        if isinstance(error, Exception):
            return False
        if isinstance(error, (Interrupted, Cancelled, GeneratorExit)) or (
            self.loop and self.loop.is_cancelling()
        ):
            return True
        return self._in_caller and came_by_signal(error)

    def kept_if_asked(self, verb: Verb, result: Any, number: int) -> Any:
        if type(result) is Outcome:
            return result.reply(self.refs, number)
        if verb == "ref":
            return self.refs.keep(number, result)
        if verb == "stream":
            return self.refs.begin_stream(number, result)
        return result

    def descriptors(self) -> list[int]:
        """Those that are open for the host's sake, and not the object's."""
        holders = self.loop, self.listener, self.parts and self.parts.processes
        return [fd for holder in holders if holder for fd in holder.descriptors()]

    def stop_listening(self) -> None:
        listener, self.listener = self.listener, None
        if listener:
            listener.close()

    def become_copy(self) -> None:
        self.refs.leave_to_source()
        if self.loop:
            self.loop.leave_to_source()

    def close(self) -> None:
        self.finished = True
        if not self.is_last_copy():  # Not even a finalizer may run: the others share its files.
            return
        obj, self.obj = self.obj, None
        with ExitStack() as steps:  # Last first, and each even if another fails.
            steps.callback(lambda: self.loop.close() if self.loop else None)
            steps.callback(lambda: self.awaited(self.enter(close_object, obj)))
            steps.callback(self.refs.clear)
            for number in self.refs.open_streams():
                steps.callback(lambda n: self.awaited(self.enter(self.refs.end_stream, n)), number)

    def _run_own(self, verb: Verb, args: Args) -> Any:
        if verb == "close":
            return self.close()
        if self.is_spent:
            raise ClosedError("this reference ended when its worker was recycled; make a new one")
        if verb == "build":
            (factory,) = args
            built = self.enter(factory)
            if self._in_caller:
                self._context = copy_context()  # With what the factory has set.
            self.obj, self._is_built = self.awaited(built), True
            return Built(os.getpid(), type(self.obj).__name__)
        if verb == "setup":  # An "apply" for each. An object that one fails for is of no use.
            result = None
            for each in args:
                result = self.awaited(self.enter(run, self.obj, "apply", "", each, {}))
            return result
        assert self.copy is not None
        return self.copy(*args)

    def _run_on_kept(self, number: int, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
        if verb == "next":
            return self.refs.next_item(number)
        if verb == "end":
            return self.refs.end_stream(number)
        return run(self.refs[number], verb, path, args, kwargs)

    def _pack_item(self, item: Any, notices: list[bytes] | None, keep: int) -> Packet:
        """A stream's item stays here if it cannot be pickled. So does a file, which is no data."""
        if not issubclass(type(item), io.IOBase):
            with suppress(*PICKLING_ERRORS):
                return dumps(item if notices is None else Noticed(notices, item))
        reply = keep_whole(self.refs, keep, item)
        return dumps(reply if notices is None else Noticed(notices, reply))
