"""Catches a worker's log records and warnings, for the caller to show as its own.

Each becomes a notice. That goes out at once if the backend has a way, so that a crash cannot lose
it, and otherwise with the next reply.
"""

from __future__ import annotations

import logging
import marshal
import sys
import threading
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
from remoteobj._system.modules import frames
from remoteobj._system.processes import after_fork
from remoteobj._wire.serialize import ATOMS, PICKLING_ERRORS, Sealed, dumps, seal

# How much may wait for the next reply. Notices that could go ahead wait only if nobody reads them.
_MOST_UNREAD_BYTES = 4 * 2**20
_MOST_BYTES_BY_REPLY = 64 * 2**20
_MOST_REPEATS = 1000
_MOST_LINES = 200


class LogSettings(NamedTuple):
    """The caller's. They travel as a bare tuple."""

    # By logger name, "" being the root: its level, and where its handlers write.
    loggers: dict[str, tuple[int, list[str]]]
    level_names: dict[int, str]  # Those that it has added or changed.
    filters: list[Filter]


NO_SETTINGS = LogSettings({}, {}, [])


class CaughtWarning(NamedTuple):
    text: str
    categories: list[Sealed]  # Its class, and then the nearest that is built in.
    filename: str
    lineno: int
    module: str | None


def destination(handler: logging.Handler) -> str:
    """Where a handler writes, if that is a place that two processes can share; or else ""."""
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    stream = getattr(handler, "stream", None)
    return "console" if stream is not None and stream in (sys.stdout, sys.stderr) else ""


class LogCapture:
    """`send` sends a notice ahead of the reply, and returns whether it could.

    It may wait for a caller that is reading, unless its second argument says that the command is
    ending. Without it, all notices go with replies.
    """

    def __init__(self, send: Callable[[bytes, bool], bool] | None = None) -> None:
        self.has_notices = False
        self.find_env: Callable[[], int | None] = lambda: None  # Which one is running now.
        self._send, self._lock = send, threading.RLock()
        self._is_sending = False
        self._most_bytes = _MOST_UNREAD_BYTES if send else _MOST_BYTES_BY_REPLY
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = self._dropped = 0
        self._repeats = Counter[tuple[str, int]]()  # Of warnings, since the last reply.
        self._lines_left = _MOST_LINES
        self._sent: set[tuple[str, type, str, int]] = set()  # Warnings that show only once.
        self._settings = NO_SETTINGS

    def install(self) -> None:
        def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            self._on_record(logger, record)

        after_fork(self._leave_to_parent)
        logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign, assignment]
        warnings.showwarning = self._on_warning
        keep_only_errors()

    def configure(self, settings: tuple[Any, ...]) -> None:
        """Follow the caller's changes, and leave alone what only the worker has set."""
        new = LogSettings(*settings)
        old, self._settings = self._settings, new
        for name in old.loggers.keys() | new.loggers.keys():
            level, _ = new.loggers.get(name, (logging.NOTSET, []))
            if level != old.loggers.get(name, (logging.NOTSET, []))[0] or not old.loggers:
                logging.getLogger(name).setLevel(level)
        for level, name in new.level_names.items() - old.level_names.items():
            logging.addLevelName(level, name)
        follow_filters(new.filters)
        self._sent.clear()

    def take_notices(self) -> list[bytes]:
        """Those that have not gone out yet."""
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
        self._waiting_bytes = self._dropped = 0

    def _leave_to_parent(self) -> None:
        self._lock = threading.RLock()
        self._is_sending = False
        self._forget()

    def _on_record(self, logger: logging.Logger | None, record: logging.LogRecord) -> None:
        was_handled, stopped_at = False, None
        while logger:  # Handlers that only the worker has go on working.
            _, in_caller = self._settings.loggers.get(logger.name if logger.parent else "", (0, []))
            for handler in logger.handlers:
                was_handled = True
                if record.levelno >= handler.level and destination(handler) not in in_caller:
                    handler.handle(record)
            stopped_at = None if logger.propagate else logger.name
            logger = logger.parent if logger.propagate else None
        try:
            text = record.getMessage()
        except Exception as error:  # Logging never raises.
            text = f"{record.msg!r} could not be formatted: {error!r}"
        if record.exc_info and not record.exc_text:
            record.exc_text = logging.Formatter().formatException(record.exc_info)
        fields = vars(record) | {"msg": text, "args": None, "exc_info": None}
        fields["levelno"] = int(record.levelno)
        self._post(
            "record", (_as_plain(fields), was_handled, stopped_at), record.levelno >= logging.ERROR
        )

    def _on_warning(
        self, message: Any, category: type, filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        key = str(message), category, filename, lineno
        if key in self._sent:  # Python has forgotten that, as it does in `catch_warnings`.
            return
        self._repeats[filename, lineno] += 1
        if self._repeats[filename, lineno] > _MOST_REPEATS:
            return
        own = (frame for frame in frames() if frame.f_code.co_filename == filename)
        names = next((frame.f_globals for frame in own), {})
        if str(module := names.get("__name__")).startswith("remoteobj._host") and self._lines_left:
            # To Python the next is a repeat, but it may be for another line of the user's.
            self._lines_left -= 1
            names.get("__warningregistry__", {}).clear()
        elif len(self._sent) < _MOST_REPEATS and not may_show_repeats(
            self._settings.filters, category
        ):
            self._sent.add(key)
        categories = []
        for kind in category, next(c for c in category.__mro__ if c.__module__ == "builtins"):
            with suppress(*PICKLING_ERRORS):
                categories.append(seal(dumps(kind)))
        caught = CaughtWarning(_as_plain(str(message)), categories, filename, lineno, module)
        self._post("warning", tuple(caught))

    def _post(self, kind: str, content: Any, is_urgent: bool = False) -> None:
        notice = marshal.dumps((kind, self.find_env(), content))
        with self._lock:
            self.has_notices = True
            self._send_waiting()  # The caller may have begun to read, which makes room.
            if self._waiting_bytes > self._most_bytes * (1 + is_urgent):
                self._dropped += 1
                return
            if not self._waiting:  # Now, in case no reply ever comes.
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
        # A signal handler or a finalizer may log in the middle of a send. That notice goes next.
        if self._send is None or self._is_sending:
            return
        try:
            self._is_sending = True
            while self._waiting and self._send(self._waiting[0], is_ending):
                self._waiting_bytes -= len(self._waiting.popleft())
        finally:
            self._is_sending = False


def _report_dropped(count: int) -> bytes:
    text = f"{count} log records and warnings were dropped: too many came before any was read"
    fields = {"name": "remoteobj", "levelno": logging.WARNING, "levelname": "WARNING", "msg": text}
    return marshal.dumps(("record", None, (fields, False, None)))


def _as_plain(value: Any, depth: int = 4) -> Any:
    """`value`, with the text of whatever the caller might be unable to rebuild."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if isinstance(value, float):  # Such as NumPy's.
        return float(value)
    if depth and kind is dict:
        return {_as_plain(key, 0): _as_plain(item, depth - 1) for key, item in value.items()}
    if depth and kind in (list, tuple):
        return kind(_as_plain(item, depth - 1) for item in value)
    try:
        return str.__str__(str(value))
    except Exception:
        return f"<{kind.__name__}>"
