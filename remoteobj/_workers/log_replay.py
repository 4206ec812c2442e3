"""Gives a worker's log records and warnings to the caller's own handlers and filters."""

import logging
import marshal
import sys
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

from remoteobj._host.log_capture import CaughtWarning, LoggerSettings, destination
from remoteobj._wire.serialize import PICKLING_ERRORS, unseal

# `logging` empties each logger's cache whenever any level is set. So for as long as the settings
# are still in here, they are current, and finding that out costs a command one look-up.
_cache: dict[Any, Any] = logging.getLogger("remoteobj._levels")._cache  # type: ignore[attr-defined]
current_settings = partial(_cache.get, "settings")  # What `logger_settings` gave, or else `None`.

_registries: dict[str, dict[Any, Any]] = {}  # For modules that only workers have imported.


def logger_settings() -> LoggerSettings:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    settings = {
        name: (logger.level, list(filter(None, map(destination, logger.handlers))))
        for name, logger in loggers.items()
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers or not name)
    }
    if logging.root.handlers:  # Here `basicConfig` would do nothing, so nor may its handler there.
        settings[""][1].append("console")
    return _cache.setdefault("settings", settings)  # type: ignore[no-any-return]


def replay(notice: bytes, worker: str) -> None:
    """`worker` names the notice's source if its env is unknown. A warning filter may raise."""
    kind, env, content = marshal.loads(notice)
    source = worker if env is None else f"env {env}"
    suffix = f" (in {source})" if source else ""
    if kind == "warning":
        _warn(CaughtWarning(*content), suffix)
    else:
        fields, was_handled, stopped_at = content
        record = logging.makeLogRecord({"env": env} | fields | {"msg": fields["msg"] + suffix})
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
