"""Gives a worker's log records and warnings to the caller's own handlers and filters."""

from __future__ import annotations

import logging
import marshal
import sys
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from remoteobj._logs.capture import CaughtWarning, LogSettings, destination
from remoteobj._logs.warning_filters import IS_CONTEXT_AWARE, active_filters, describe_filters
from remoteobj._wire.serialize import PICKLING_ERRORS, unseal

_USUAL_LEVELS = "NOTSET", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"
_NOT_THE_USERS = "remoteobj.", "asyncio.", "contextlib"

# `logging` empties each logger's cache whenever any level is set. So for as long as the settings
# are still in here, they are current, and finding that out costs a command one look-up.
_cache: dict[Any, Any] = logging.getLogger("remoteobj._levels")._cache  # type: ignore[attr-defined]
_filters: Any = None  # A copy of those in the settings.
# The list under which a warning came. In `catch_warnings` it is another, so repeats show again.
_filters_in_use: Any = None
_registries: dict[str, dict[Any, Any]] = {}  # For modules that only workers have imported.


class Line(NamedTuple):
    """One of the user's program."""

    filename: str
    lineno: int
    module: str | None


def users_line() -> Line:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"))


def log_settings() -> LogSettings:
    """The very same object for as long as nothing has changed."""
    global _filters, _filters_in_use
    filters = active_filters() if IS_CONTEXT_AWARE else warnings.filters  # Saves each step a call.
    settings = _cache.get("settings")
    if settings and filters == _filters and (_filters_in_use or filters) is filters:
        return settings  # type: ignore[no-any-return]
    _cache.pop("settings", None)
    _filters, _filters_in_use = list(filters), None
    return _cache.setdefault("settings", _read_settings())  # type: ignore[no-any-return]


def _read_settings() -> LogSettings:
    loggers = {
        name: (int(logger.level), list(filter(None, map(destination, logger.handlers))))
        for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items()
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers or not name)
    }
    if logging.root.handlers:  # Here `basicConfig` would do nothing, so nor may its handler there.
        loggers[""][1].append("console")
    levels = (level for level in logging.getLevelNamesMapping().values() if isinstance(level, int))
    names = {int(level): str(logging.getLevelName(level)) for level in levels}
    added = {level: name for level, name in names.items() if name not in _USUAL_LEVELS}
    return LogSettings(loggers, added, describe_filters())


def replay(notice: bytes, worker: str, line: Line | None) -> None:
    """`worker` names the notice's source if its env is unknown, and `line` sent its command.

    A warning filter may raise.
    """
    kind, env, content = marshal.loads(notice)
    source = worker if env is None else f"env {env}"
    suffix = f" (in {source})" if source else ""
    if kind == "warning":
        caught = CaughtWarning(*content)
        # If its `stacklevel` leads to our code, it is about whoever made the call.
        if str(caught.module).startswith("remoteobj."):
            caught = caught._replace(**(line or users_line())._asdict())
        _warn(caught, suffix)
    else:
        fields, was_handled, stopped_at = content
        record = logging.makeLogRecord({"env": env} | fields | {"msg": fields["msg"] + suffix})
        if record.levelname == f"Level {record.levelno}":  # We may have a name for it by now.
            record.levelname = logging.getLevelName(record.levelno)
        _log(record, was_handled, stopped_at)


def _log(record: logging.LogRecord, was_handled: bool, stopped_at: str | None) -> None:
    """The worker says whether it had handlers for the record, and which logger kept it back."""
    logger = logging.getLogger(record.name)
    if record.levelno <= logger.manager.disable or record.levelno < logger.level:
        return
    if stopped_at and logging.getLogger(stopped_at).propagate:  # It is the worker's own affair.
        return
    if logger.hasHandlers() or not was_handled:
        logger.handle(record)


def _warn(caught: CaughtWarning, suffix: str) -> None:
    global _filters_in_use
    _filters_in_use = active_filters()
    text = caught.text + suffix
    warning: Warning = UserWarning(text)
    for sealed in caught.categories:
        with suppress(*PICKLING_ERRORS):
            category = unseal(sealed)
            if str(candidate := category.__new__(category, text)) == text:
                warning = candidate
                break
    if module := sys.modules.get(caught.module or ""):
        registry = vars(module).setdefault("__warningregistry__", {})
    else:
        registry = _registries.setdefault(caught.filename, {})
    where = caught.filename, caught.lineno, caught.module or caught.filename.removesuffix(".py")
    warnings.warn_explicit(warning, type(warning), *where, registry)
