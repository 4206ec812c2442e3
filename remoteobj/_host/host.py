"""`Host`: holds one object, and runs the caller's commands on it.

Every backend puts a `Host` in its worker, and passes each packet to `answer`. For an object in the
caller's own process, the caller skips the packets and calls `execute`.

    answer      unpickles a `Command` (see `protocol.py`), and pickles the reply
     └ execute  finds the verb's handler (see `verbs.py`), and turns an exception into a `Failure`

The base class, in `code_runner.py`, awaits coroutines and handles the caller's signals.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import copy_context
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from remoteobj._errors import CallCancelled, ClosedError
from remoteobj._host.code_runner import Cancelled, CodeRunner
from remoteobj._host.live import Outcome, keep_whole
from remoteobj._host.protocol import Built, Noticed, Skipped
from remoteobj._host.refs import RefTable
from remoteobj._host.running import running
from remoteobj._host.timed_sections import TimedSections
from remoteobj._host.verbs import (
    HANDLERS,
    STARTUP_VERBS,
    STREAM,
    WORKER,
    Args,
    Kwargs,
    Verb,
    close_object,
    run,
)
from remoteobj._wire.exceptions import Failure
from remoteobj._wire.serialize import PICKLING_ERRORS, Packet, dumps, loads

if TYPE_CHECKING:
    from remoteobj._host.caller import CallerLine
    from remoteobj._host.cancels import CancelReader
    from remoteobj._host.interfaces import Copier, Listener, LogSource


class Host(CodeRunner):
    """The first command builds the object. Once the host is `finished`, its worker ends.

    A host without `logs` is in the caller's own process, where records need no forwarding.
    """

    def __init__(self, logs: LogSource | None = None) -> None:
        super().__init__(in_caller=logs is None)
        self.obj: Any = None
        self.refs = RefTable()
        self._is_built = False
        self.is_spent = False  # The worker is to be recycled, and refuses all commands but "close".
        # How many commands are running in the caller: two, if a signal handler has sent one.
        self.depth = 0
        self.after_reply: list[Callable[[], None]] = []  # Work that the caller need not wait for.

        # What a backend or a shard plugs in, if it has that feature.
        self.logs = logs
        self.caller: CallerLine | None = None
        self.copier: Copier | None = None
        self.listener: Listener | None = None
        # Given a moment, returns for how long the program has been suspended since, as by Ctrl-Z.
        self.paused_seconds: Callable[[float], float] = lambda since: 0.0

        if logs:
            logs.install()
            running.host = self

    def follow(self, cancels: CancelReader) -> None:
        """Let the caller stop commands through `cancels`. Each copy of a worker gets a new one."""
        self._cancels = cancels
        if self.sections:  # This is a copy, and those sections were its source's.
            self.sections.processes.close()
        self.sections = TimedSections(cancels.record, self._is_overdue, self._report_processes)

    def _report_processes(self, pids: list[int]) -> None:
        assert self.caller is not None
        self.caller.report_processes(pids)

    def answer(self, request: Packet, call_id: int = 0) -> Packet:
        """Run the command in a packet, and return the packet of its reply."""
        logs = self.logs
        assert logs is not None
        attempt = "unpickle the arguments"  # What has failed, if an exception comes.
        # `None` if the command logs nothing. The list is empty if all was sent ahead of the reply.
        notices: list[bytes] | None = None
        try:
            if self._cancels and not self._cancels.begin(call_id):
                return dumps(Skipped)
            # Hot path: these are the fields of a `Command`, which arrives as a bare tuple.
            verb, path, arguments, log_settings, target, keep, has_soft_timeout = loads(request)
            args, kwargs = arguments
            if self.sections:
                if has_soft_timeout:
                    self.sections.report_existing_processes()
                else:
                    self.sections.expect_new_processes()
            if log_settings:
                logs.configure(log_settings)

            result = self.execute(verb, path, args, kwargs, target, keep, call_id)

            attempt = "pickle the result"
            if logs.has_notices:
                notices = logs.take_notices()
            if verb == "next":
                return self._pack_stream_item(result, notices, keep)
            if notices is None:
                return dumps(result)
            return dumps(Noticed(notices, result))
        except self.interruption:
            raise
        except BaseException as error:
            if not self._is_built:
                self.finished = True
            all_notices = (notices or []) + logs.take_notices()
            return dumps(Noticed(all_notices, Failure(error, attempt)))

    def _pack_stream_item(self, item: Any, notices: list[bytes] | None, keep: int) -> Packet:
        """An item stays in the worker if it cannot be pickled, or is a file and so not data."""
        if not issubclass(type(item), io.IOBase):
            with suppress(*PICKLING_ERRORS):
                return _pack_reply(item, notices)
        return _pack_reply(keep_whole(self.refs, keep, item), notices)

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
        """Run a command, and return its result or a `Failure`. See `Command` for the arguments.

        Hot path: every call comes through here, so its steps are not split into methods.
        """
        try:
            if self.is_spent and verb != "close":
                raise ClosedError(
                    "this reference ended when its worker was recycled; make a new one"
                )
            handler = HANDLERS[verb]
            subject = handler.subject
            if subject is WORKER:
                return handler.function(self, args)

            result = None
            try:
                # From here on, a cancel signal raises `Cancelled`. One may have come already.
                self._cancellable_id = call_id
                if self._cancels and self._cancels.is_cancelled(call_id):
                    return Failure(CallCancelled("the command was cancelled before it began"))

                if subject is STREAM:
                    result = self.enter(handler.function, self.refs, target)
                elif target:
                    result = self.enter(handler.function, self.refs[target], path, args, kwargs)
                else:
                    result = self.enter(handler.function, self.obj, path, args, kwargs)

                if type(result) is CoroutineType and self._must_await(verb, keep):
                    result = self.awaited(result)
                if keep:
                    return self.kept_if_asked(verb, result, keep)
                return result
            except Cancelled:
                if type(result) is CoroutineType:
                    result.close()  # Or it would warn, in a later command, that nobody awaited it.
                raise
            finally:
                self._cancellable_id = 0
        except self.interruption:
            raise
        except BaseException as error:
            if verb in STARTUP_VERBS:
                self.finished = True
            return Failure(error)

    def _must_await(self, verb: Verb, keep: int) -> bool:
        """In the caller, a plain command returns its coroutine, for the caller's own loop."""
        return not self.in_caller or bool(keep) or verb == "end"

    def kept_if_asked(self, verb: Verb, result: Any, number: int) -> Any:
        """Keep what must stay of a command's result under `number`, and return the reply."""
        if type(result) is Outcome:
            return result.reply(self.refs, number)
        keep_result = HANDLERS[verb].keep_result
        if keep_result:
            return keep_result(self.refs, number, result)
        return result

    def build(self, factory: Callable[[], Any]) -> Built:
        """Run "build": make the object. The factory may be `async def`."""
        built = self.enter(factory)
        if self.in_caller:
            self._context = copy_context()  # With the variables that the factory has set.
        self.obj = self.awaited(built)
        self._is_built = True
        return Built(os.getpid(), type(self.obj).__name__)

    def set_up(self, steps: Args) -> Any:
        """Run "setup": each step is the arguments of an "apply". Return the last step's result."""
        result = None
        for step in steps:
            result = self.enter(run, self.obj, "apply", "", step, {})
            result = self.awaited(result)
        return result

    def copy(self, order: Args) -> int:
        """Run "copy": fork this worker, and return the pid of the copy, which is paused."""
        assert self.copier is not None
        return self.copier.copy(*order)

    def resume(self) -> int:
        """Run "resume": let this worker, which is a paused copy, go on. Return its pid."""
        assert self.copier is not None
        return self.copier.resume()

    def become_copy(self) -> None:
        """In a new copy of the worker: give up what belongs to the source alone."""
        self.refs.leave_to_source()
        if self.loop:
            self.loop.leave_to_source()

    def is_last_copy(self) -> bool:
        """Return whether no other copy of the object is left. Ask only when closing."""
        return self.copier is None or self.copier.is_last()

    def descriptors(self) -> list[int]:
        """Return the file descriptors that are open for the host's sake, and not the object's."""
        fds: list[int] = []
        if self.loop:
            fds += self.loop.descriptors()
        if self.listener:
            fds += self.listener.descriptors()
        if self.sections:
            fds += self.sections.processes.descriptors()
        return fds

    def stop_listening(self) -> None:
        """Close the `listener`, if there is one."""
        listener = self.listener
        self.listener = None
        if listener:
            listener.close()

    def close(self) -> None:
        """Run "close": end the streams, drop the kept objects, and close the object and loop."""
        self.finished = True
        if not self.is_last_copy():  # Not even a finalizer may run: the copies share its files.
            return
        obj = self.obj
        self.obj = None
        # The steps run from the last to the first, and each runs even if another has failed.
        with ExitStack() as steps:
            steps.callback(self._close_loop)
            steps.callback(self._run_and_await, close_object, obj)
            steps.callback(self.refs.clear)
            for number in self.refs.open_streams():
                steps.callback(self._run_and_await, self.refs.end_stream, number)

    def _run_and_await(self, function: Callable[[Any], Any], argument: Any) -> None:
        self.awaited(self.enter(function, argument))

    def _close_loop(self) -> None:
        if self.loop:  # An `async def close` may have made it only just now.
            self.loop.close()


def _pack_reply(result: Any, notices: list[bytes] | None) -> Packet:
    if notices is None:
        return dumps(result)
    return dumps(Noticed(notices, result))
