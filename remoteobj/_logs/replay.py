"""The caller's side of logging: gives each notice to the caller's own handlers and filters.

This module also reads the caller's settings, which a command takes to the worker if they have
changed. `capture.py` describes a notice.
"""

from __future__ import annotations

import logging
import marshal
import sys
import warnings
from contextlib import suppress
from typing import Any

from remoteobj._logs.capture import (
    CONSOLE,
    WARNING,
    CaughtRecord,
    CaughtWarning,
    LogSettings,
    destination,
)
from remoteobj._logs.warning_filters import IS_CONTEXT_AWARE, active_filters, describe_filters
from remoteobj._system.modules import Line, users_line
from remoteobj._wire.serialize import PICKLING_ERRORS, Sealed, unseal

_USUAL_LEVELS = "NOTSET", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"

# `logging` empties each logger's cache whenever any level is set. We keep the settings in such a
# cache. So for as long as they are still there, they are current, and one look-up finds that out.
_cache: dict[Any, Any] = logging.getLogger("remoteobj._levels")._cache  # type: ignore[attr-defined]
_filters: Any = None  # A copy of the warning filters from which the cached settings were made.
# The list of filters under which a worker's warning last came. `catch_warnings` swaps in an equal
# list, under which a repeat must show again. So then the settings are sent again too.
_filters_in_use: Any = None
# By file name, the warnings already shown from modules that only workers have imported.
_registries: dict[str, dict[Any, Any]] = {}


def log_settings() -> LogSettings:
    """The caller's settings, which are the very same object for as long as nothing has changed."""
    global _filters, _filters_in_use
    # Hot path: each command and each step calls this, so the usual case calls no Python function.
    filters = active_filters() if IS_CONTEXT_AWARE else warnings.filters
    settings: LogSettings | None = _cache.get("settings")
    if settings and filters == _filters and (not _filters_in_use or _filters_in_use is filters):
        return settings
    # Ctrl-C: the old settings go first, or they might be taken to match the new `_filters`.
    _cache.pop("settings", None)
    _filters = list(filters)
    _filters_in_use = None
    # With `setdefault`, threads that get here together all return the same object.
    return _cache.setdefault("settings", _read_settings())  # type: ignore[no-any-return]


def _read_settings() -> LogSettings:
    return LogSettings(_describe_loggers(), _added_level_names(), describe_filters())


def _describe_loggers() -> dict[str, tuple[int, list[str]]]:
    """The level and the destinations of the root, and of each logger that has been set up."""
    loggers = {}
    for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
        if not isinstance(logger, logging.Logger):  # It is a placeholder for a parent's name.
            continue
        is_root = name == ""
        if not (is_root or logger.level or logger.handlers):
            continue
        places = [destination(handler) for handler in logger.handlers]
        loggers[name] = int(logger.level), [place for place in places if place]
    if logging.root.handlers:
        # `basicConfig` would do nothing here. So if the object calls it in a worker, the handler
        # that it adds there must write nothing either.
        _, destinations = loggers[""]
        destinations.append(CONSOLE)
    return loggers


def _added_level_names() -> dict[int, str]:
    added = {}
    for level in logging.getLevelNamesMapping().values():
        if not isinstance(level, int):
            continue
        name = str(logging.getLevelName(level))
        if name not in _USUAL_LEVELS:
            added[int(level)] = name
    return added


def replay(notice: bytes, worker: str, line: Line | None) -> None:
    """Log or warn in this process as a worker did. This raises if a warning filter says "error".

    Args:
        notice: What the worker sent.
        worker: The name to show as the source, if the notice names no env. It may be empty.
        line: The user's line that sent the running command, if that was recorded.
    """
    kind, env, content = marshal.loads(notice)
    source = worker if env is None else f"env {env}"
    suffix = f" (in {source})" if source else ""
    if kind == WARNING:
        caught = _move_to_users_line(CaughtWarning(*content), line)
        _warn(caught, suffix)
    else:
        _log(CaughtRecord(*content), env, suffix)


def _log(caught: CaughtRecord, env: int | None, suffix: str) -> None:
    fields = {"env": env} | caught.fields  # An `env` that the user gave as `extra` is kept.
    fields["msg"] = caught.fields["msg"] + suffix
    record = logging.makeLogRecord(fields)
    if record.levelname == f"Level {record.levelno}":  # The caller may have a name for it by now.
        record.levelname = logging.getLevelName(record.levelno)
    logger = logging.getLogger(record.name)
    if record.levelno <= logger.manager.disable or record.levelno < logger.level:
        return
    if caught.stopped_at and logging.getLogger(caught.stopped_at).propagate:
        return  # Only the worker has turned propagation off, to keep these records to itself.
    # Without a handler, `logging` prints the record itself. That is needless if the worker had one.
    if logger.hasHandlers() or not caught.was_handled:
        logger.handle(record)


def _move_to_users_line(caught: CaughtWarning, line: Line | None) -> CaughtWarning:
    """If a warning's `stacklevel` leads to our code, it is about the line that called us."""
    if not str(caught.module).startswith("remoteobj."):
        return caught
    line = line or users_line()
    return caught._replace(filename=line.filename, lineno=line.lineno, module=line.module)


def _warn(caught: CaughtWarning, suffix: str) -> None:
    global _filters_in_use
    _filters_in_use = active_filters()
    warning = _make_warning(caught.text + suffix, caught.categories)
    # Python keeps a registry for each module, of the warnings that it has already shown.
    module = sys.modules.get(caught.module or "")
    if module:
        registry = vars(module).setdefault("__warningregistry__", {})
    else:
        registry = _registries.setdefault(caught.filename, {})
    module_name = caught.module or caught.filename.removesuffix(".py")
    warnings.warn_explicit(
        warning, type(warning), caught.filename, caught.lineno, module_name, registry
    )


def _make_warning(text: str, categories: list[Sealed]) -> Warning:
    """Make a warning of the first category that can be unpickled here, and that shows `text`."""
    for sealed in categories:
        with suppress(*PICKLING_ERRORS):
            category = unseal(sealed)
            # `__init__` is left out, because it may need other arguments than the text.
            warning: Warning = category.__new__(category, text)
            if str(warning) == text:
                return warning
    return UserWarning(text)
