"""Keeps the replies that `proxy.result()` may still ask for, in bounded memory.

`call` and then `result()` must work for any number of calls, so a reply outlives its future. But a
service may send calls for months, and never collect a reply. To tell the two apart, each
uncollected call goes through three stages:

    waiting ──> passed over ──> let go

A call that is done is *passed over* when its thread collects a later reply, or a minute after it
was sent. Only a bounded number of those calls is kept, and the oldest are *let go*. From then on
only a call's own future can collect it, and `result()` raises so that it never skips a reply.
"""

import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from remoteobj._system.locks import new_reentrant_lock
from remoteobj._workers.worker import Call

Convert = Callable[[Any], Any] | None  # Turns a reply into the future's value, if anything does.

_MOST_PASSED_OVER = 1000
_MOST_PASSED_OVER_BYTES = 32 * 2**20
_WAITING_SECONDS = 60.0  # After this, a call that is done is passed over.
_CHECK_SECONDS = 1.0  # How often sending a call also looks at the earlier calls.


class Entry:
    """One call among the `Uncollected`."""

    __slots__ = "call", "convert", "future", "is_let_go", "sent_at"

    def __init__(self, call: Call, convert: Convert) -> None:
        self.call = call
        self.convert = convert
        self.future: weakref.ref[Any] | None = None  # The future that the command has returned.
        self.sent_at = monotonic()
        self.is_let_go = False


def log_when_unwanted(call: Call, future: weakref.ref[Any] | None) -> None:
    """From now on only `future` can collect the call. Once that is garbage, a failure is logged."""
    if call.on_failure is None:
        call.on_failure = partial(_abandon_with_future, future)
        if call.error is not None:
            _abandon_with_future(future, call)


def _abandon_with_future(reference: weakref.ref[Any] | None, call: Call) -> None:
    """Log the error of a failed call as soon as its future is garbage, unless it is collected."""
    future = reference() if reference else None
    if future is None:
        call.abandon()
    else:
        # The finalizer must not hold the call: its error's traceback may come to lead to `future`.
        weakref.finalize(future, call.error_logger()).atexit = False


class Uncollected:
    """The calls that one thread has sent through one proxy, and that nobody has collected."""

    _is_finalizing = staticmethod(sys.is_finalizing)  # At exit, the name `sys` may be gone.

    def __init__(self) -> None:
        self._lock = new_reentrant_lock()  # Any thread may collect a future.
        self._let_go = 0  # How many uncollected calls have been let go.
        # These two are ordered sets, oldest first. The calls that are waiting are the newest.
        self._passed_over: OrderedDict[Entry, None] = OrderedDict()
        self._passed_over_bytes = 0
        self._waiting: OrderedDict[Entry, None] = OrderedDict()
        self._checked_at = monotonic()

    def __del__(self) -> None:
        # Not `weakref.finalize`, which would keep the calls alive, and through them the proxy.
        if not self._is_finalizing():
            for entry in list(self._waiting):  # The thread or the proxy is gone.
                entry.call.abandon()

    def add(self, entry: Entry) -> None:
        with self._lock:
            self._waiting[entry] = None
        if entry.sent_at > self._checked_at + _CHECK_SECONDS:
            self._check_without_waiter(entry)

    def _check_without_waiter(self, newest: Entry) -> None:
        """Do for a thread that only ever sends what collecting a reply would have done.

        Otherwise nothing would read that thread's replies, pass them over, or log its failures.
        """
        newest.call.worker.catch_up()
        with self._lock:
            previous_check = self._checked_at
            self._checked_at = newest.sent_at
            self.pass_over(newest.sent_at - _WAITING_SECONDS)
            # A failure that has been waiting since the last check is logged without more delay.
            for entry in list(self._waiting):
                if entry.sent_at > previous_check or not entry.call.done:
                    break
                if entry.call.error:
                    log_when_unwanted(entry.call, entry.future)

    def remove(self, entry: Entry) -> None:
        """Forget a call that was collected or abandoned. Removing it again does nothing."""
        with self._lock:
            if entry in self._passed_over:
                del self._passed_over[entry]
                self._passed_over_bytes -= entry.call.reply_bytes
            elif entry.is_let_go:
                entry.is_let_go = False
                self._let_go -= 1
            else:
                self._waiting.pop(entry, None)

    def pass_over(self, sent_before: float) -> None:
        """Pass over the oldest calls, as far as they are done and were sent before that time.

        Only calls that were passed over earlier are let go to make room. So a user who sends any
        number of calls, and collects the last one first, can still collect all the others.
        """
        with self._lock:
            has_made_room = False
            while self._waiting:
                entry = next(iter(self._waiting))
                if not (entry.call.done and entry.sent_at <= sent_before):
                    return
                if not has_made_room:
                    self._make_room()
                    has_made_room = True
                # Ctrl-C: the entry is added before it is removed, so that it is never lost.
                self._passed_over[entry] = None
                self._passed_over_bytes += entry.call.reply_bytes
                del self._waiting[entry]
                log_when_unwanted(entry.call, entry.future)

    def _make_room(self) -> None:
        """Let go of the oldest calls, until those that are passed over are within the bounds."""
        while self._passed_over and (
            len(self._passed_over) > _MOST_PASSED_OVER
            or self._passed_over_bytes > _MOST_PASSED_OVER_BYTES
        ):
            # Ctrl-C: count the call first, so that `result()` can never silently skip its reply.
            self._let_go += 1
            entry, _ = self._passed_over.popitem(last=False)
            entry.is_let_go = True
            self._passed_over_bytes -= entry.call.reply_bytes

    def oldest(self) -> Entry | None:
        """Return the oldest uncollected call, if there is one. Raise if that was let go."""
        with self._lock:
            if self._let_go > 0:
                raise RuntimeError(
                    f"result() cannot give the oldest of this thread's replies: {self._let_go} "
                    "that nobody collected were let go, to keep memory bounded. Keep the future "
                    "that a command returns, and call its result()"
                )
            entries = self._passed_over or self._waiting
            return next(iter(entries), None)


class UncollectedByThread:
    """Each thread's `Uncollected`. A proxy shares this with its copies from `with_options`."""

    def __init__(self) -> None:
        # By thread object, not by id: a new thread may get the id of one that has ended.
        self._by_thread = weakref.WeakKeyDictionary[threading.Thread, Uncollected]()
        self.is_used = False  # Hot path: while this is false, there is nothing to pass over.

    def of_this_thread(self) -> Uncollected:
        self.is_used = True
        thread = threading.current_thread()
        uncollected = self._by_thread.get(thread)
        if uncollected is None:
            uncollected = Uncollected()
            self._by_thread[thread] = uncollected
        return uncollected

    def pass_over_all(self) -> None:
        """Pass over this thread's calls, because it has waited for a command that came later."""
        self.of_this_thread().pass_over(monotonic())
