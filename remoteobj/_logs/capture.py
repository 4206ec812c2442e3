"""The worker's side of logging: catches log records and warnings, and makes notices of them.

A notice goes out at once if the backend has a way to send it, so that a crash cannot lose it.
Otherwise it waits here for the next reply. If too much is waiting, further notices are dropped, and
the caller is told how many.

A notice is the tuple `(kind, env, content)`, written by `marshal`. `kind` is `RECORD` or `WARNING`,
`env` is the id of the env that was running or else `None`, and `content` is a `CaughtRecord` or a
`CaughtWarning` as a plain tuple.
"""

from __future__ import annotations

import logging
import marshal
import sys
import warnings
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from remoteobj._logs.warning_filters import (
    Filter,
    follow_filters,
    keep_only_errors,
    may_show_repeats,
)
from remoteobj._system.locks import new_reentrant_lock
from remoteobj._system.modules import frames
from remoteobj._system.processes import after_fork
from remoteobj._wire.serialize import ATOMS, PICKLING_ERRORS, Sealed, dumps, seal

RECORD = "record"
WARNING = "warning"
CONSOLE = "console"  # The `destination` of a handler that writes to `stdout` or `stderr`.

# How many bytes of notices may wait for the next reply. If the backend can send notices ahead, they
# wait only when nobody is reading them, so the limit is lower. Errors may take twice as much.
_MOST_UNREAD_BYTES = 4 * 2**20
_MOST_BYTES_BY_REPLY = 64 * 2**20
_MOST_REPEATS = 1000  # How many warnings one line of code may send during one command.
_MOST_REMEMBERED = 1000  # How many warnings are remembered as sent.
_MOST_REGISTRY_RESETS = 200  # See `_prepare_for_repeats`.
_DEEPEST_NESTING = 4  # In a record's fields, a container that is nested deeper becomes text.


class LogSettings(NamedTuple):
    """The caller's settings for logging and warnings. They travel as a plain tuple."""

    # By the name of each logger, with "" for the root: its level, and its handlers' destinations.
    loggers: dict[str, tuple[int, list[str]]]
    level_names: dict[int, str]  # The names of levels that the caller has added or changed.
    filters: list[Filter]


NO_SETTINGS = LogSettings({}, {}, [])
_UNSET_LOGGER: tuple[int, list[str]] = logging.NOTSET, []


class CaughtRecord(NamedTuple):
    """A log record on its way to the caller."""

    fields: dict[str, Any]  # The record's attributes, with its message already formatted.
    was_handled: bool  # Whether the worker has a handler of its own for the record's logger.
    stopped_at: str | None  # The name of the logger that did not propagate the record, if any.


class CaughtWarning(NamedTuple):
    """A warning on its way to the caller."""

    text: str
    # The warning's class, and then its nearest built-in base in case the caller lacks that class.
    categories: list[Sealed]
    filename: str
    lineno: int
    module: str | None


class _WarningKey(NamedTuple):
    """Two warnings with the same key are repeats of each other."""

    text: str
    category: type
    filename: str
    lineno: int


def destination(handler: logging.Handler) -> str:
    """Where a handler writes, if that is a place that two processes can share, or else "".

    If the caller and a worker both have a handler for one destination, only the caller's is used.
    Otherwise each record would appear there twice.
    """
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    stream = getattr(handler, "stream", None)
    if stream is not None and stream in (sys.stdout, sys.stderr):
        return CONSOLE
    return ""


class LogCapture:
    """The `LogSource` of a worker: see `_host/interfaces.py`.

    Args:
        send: Sends a notice ahead of the reply, and returns whether it could. It may wait for a
            caller that is reading, unless its second argument says that the command is ending.
            Without this function, all notices go with replies.
    """

    def __init__(self, send: Callable[[bytes, bool], bool] | None = None) -> None:
        self.has_notices = False  # Whether any came since the last reply, even if they were sent.
        self.find_env: Callable[[], int | None] = lambda: None  # Gives the running env's id.
        self._send = send
        self._settings = NO_SETTINGS
        self._lock = new_reentrant_lock()
        self._is_sending = False
        self._most_bytes = _MOST_UNREAD_BYTES if send else _MOST_BYTES_BY_REPLY
        self._waiting: deque[bytes] = deque()  # The notices that have not been sent yet.
        self._waiting_bytes = 0
        self._dropped = 0  # How many notices were dropped and are not yet reported.
        # By file name and line number, how many warnings have come since the last reply.
        self._repeats = Counter[tuple[str, int]]()
        self._sent: set[_WarningKey] = set()  # The warnings that the caller would not show again.
        self._registry_resets_left = _MOST_REGISTRY_RESETS

    def install(self) -> None:
        """Begin to catch the log records and warnings of this process."""

        # Replacing this method catches every record, even if the user's code removes all handlers.
        def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            self._on_record(logger, record)

        after_fork(self._reset_in_fork)
        logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign, assignment]
        warnings.showwarning = self._on_warning
        keep_only_errors()

    def configure(self, settings: tuple[Any, ...]) -> None:
        """Apply what the caller has changed, and leave alone what only the worker has set."""
        new = LogSettings(*settings)
        old = self._settings
        self._settings = new
        is_first = not old.loggers
        for name in old.loggers.keys() | new.loggers.keys():
            old_level, _ = old.loggers.get(name, _UNSET_LOGGER)
            new_level, _ = new.loggers.get(name, _UNSET_LOGGER)
            if is_first or new_level != old_level:
                logging.getLogger(name).setLevel(new_level)
        for level, name in new.level_names.items() - old.level_names.items():
            logging.addLevelName(level, name)
        follow_filters(new.filters)
        self._sent.clear()

    def take_notices(self) -> list[bytes]:
        """At the end of a command: send what can go ahead, and return the rest for the reply."""
        with self._lock:
            self._queue_report_of_dropped()
            self._send_waiting(is_ending=True)
            notices = list(self._waiting)
            self._forget()
        return notices

    def _forget(self) -> None:
        self._waiting.clear()
        self._repeats.clear()
        self.has_notices = False
        self._waiting_bytes = 0
        self._dropped = 0

    def _reset_in_fork(self) -> None:
        """The parent will send the waiting notices, and one of its threads may have the lock."""
        self._lock = new_reentrant_lock()
        self._is_sending = False
        self._forget()

    def _on_record(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        was_handled, stopped_at = self._call_own_handlers(logger, record)
        caught = CaughtRecord(_plain_fields(record), was_handled, stopped_at)
        self._add_notice(RECORD, tuple(caught), is_error=record.levelno >= logging.ERROR)

    def _call_own_handlers(
        self, logger: logging.Logger, record: logging.LogRecord
    ) -> tuple[bool, str | None]:
        """Do what `Logger.callHandlers` does, for the handlers that only the worker has.

        Return `was_handled` and `stopped_at` for the `CaughtRecord`.
        """
        was_handled = False
        while True:
            name = logger.name if logger.parent else ""
            _, callers_destinations = self._settings.loggers.get(name, _UNSET_LOGGER)
            for handler in logger.handlers:
                was_handled = True
                is_wanted = record.levelno >= handler.level
                if is_wanted and destination(handler) not in callers_destinations:
                    handler.handle(record)
            if not logger.propagate:
                return was_handled, logger.name
            if not logger.parent:
                return was_handled, None
            logger = logger.parent

    def _on_warning(
        self, message: Any, category: type, filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        """Takes the place of `warnings.showwarning`."""
        key = _WarningKey(str(message), category, filename, lineno)
        if key in self._sent:  # Python forgets what it has shown at each `catch_warnings`.
            return
        self._repeats[filename, lineno] += 1
        if self._repeats[filename, lineno] > _MOST_REPEATS:
            return
        module_globals = _globals_of(filename)
        self._prepare_for_repeats(key, module_globals)
        module = module_globals.get("__name__")
        caught = CaughtWarning(
            _as_plain(key.text), _seal_categories(category), filename, lineno, module
        )
        self._add_notice(WARNING, tuple(caught))

    def _prepare_for_repeats(self, key: _WarningKey, module_globals: dict[str, Any]) -> None:
        """Arrange that a repeat of this warning is sent only if the caller might show it."""
        is_about_our_code = str(module_globals.get("__name__")).startswith("remoteobj._host")
        if is_about_our_code and self._registry_resets_left:
            # The caller will show this warning at the user's line that sent the command. To Python
            # the next one is a repeat, but it may be for another of the user's lines.
            self._registry_resets_left -= 1
            module_globals.get("__warningregistry__", {}).clear()
            return
        has_room = len(self._sent) < _MOST_REMEMBERED
        if has_room and not may_show_repeats(self._settings.filters, key.category):
            self._sent.add(key)

    def _add_notice(self, kind: str, content: tuple[Any, ...], is_error: bool = False) -> None:
        """Send a notice now, or keep it for later, or drop it if too much is waiting."""
        notice = marshal.dumps((kind, self.find_env(), content))
        most_bytes = 2 * self._most_bytes if is_error else self._most_bytes
        with self._lock:
            self.has_notices = True
            self._send_waiting()  # The caller may have begun to read, which makes room.
            if self._waiting_bytes > most_bytes:
                self._dropped += 1
                return
            if not self._waiting:  # The flood is over. Report it now, in case no reply ever comes.
                self._queue_report_of_dropped()
            self._queue(notice)
            self._send_waiting()

    def _queue(self, notice: bytes) -> None:
        self._waiting.append(notice)
        self._waiting_bytes += len(notice)

    def _queue_report_of_dropped(self) -> None:
        if self._dropped:
            self._queue(_report_dropped(self._dropped))
            self._dropped = 0

    def _send_waiting(self, is_ending: bool = False) -> None:
        """Send the waiting notices in order, until one cannot be sent."""
        # A signal handler or a finalizer may log in the middle of a send. Its notice is only
        # queued, and the loop that it interrupted sends that next.
        if self._send is None or self._is_sending:
            return
        try:
            self._is_sending = True
            while self._waiting and self._send(self._waiting[0], is_ending):
                notice = self._waiting.popleft()
                self._waiting_bytes -= len(notice)
        finally:
            self._is_sending = False


def _report_dropped(count: int) -> bytes:
    """A notice which says that others were dropped."""
    text = f"{count} log records and warnings were dropped: too many came before any was read"
    fields = {"name": "remoteobj", "levelno": logging.WARNING, "levelname": "WARNING", "msg": text}
    caught = CaughtRecord(fields, was_handled=False, stopped_at=None)
    return marshal.dumps((RECORD, None, tuple(caught)))


def _plain_fields(record: logging.LogRecord) -> dict[str, Any]:
    """A record's attributes, with its message and its exception formatted as text."""
    try:
        text = record.getMessage()
    except Exception as error:  # A call of a logger never raises.
        text = f"{record.msg!r} could not be formatted: {error!r}"
    if record.exc_info and not record.exc_text:
        record.exc_text = logging.Formatter().formatException(record.exc_info)
    fields = vars(record) | {"msg": text, "args": None, "exc_info": None}
    fields["levelno"] = int(record.levelno)  # It may be a member of an enum.
    plain: dict[str, Any] = _as_plain(fields)
    return plain


def _globals_of(filename: str) -> dict[str, Any]:
    """The globals of the innermost running code from this file, or else an empty dict."""
    for frame in frames():
        if frame.f_code.co_filename == filename:
            return frame.f_globals
    return {}


def _seal_categories(category: type) -> list[Sealed]:
    """Pickle a warning's class, if that is possible, and its nearest built-in base."""
    built_in = next(base for base in category.__mro__ if base.__module__ == "builtins")
    sealed = []
    for each in category, built_in:
        with suppress(*PICKLING_ERRORS):
            sealed.append(seal(dumps(each)))
    return sealed


def _as_plain(value: Any, depth: int = _DEEPEST_NESTING) -> Any:
    """Copy `value`, with text in place of whatever the caller might be unable to rebuild."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if isinstance(value, float):  # Such as NumPy's float64.
        return float(value)
    if depth and kind is dict:
        return {_as_plain(key, 0): _as_plain(item, depth - 1) for key, item in value.items()}
    if depth and kind in (list, tuple):
        return kind(_as_plain(item, depth - 1) for item in value)
    try:
        return str.__str__(str(value))  # `str` alone may give a subclass, which `marshal` refuses.
    except Exception:
        return f"<{kind.__name__}>"
