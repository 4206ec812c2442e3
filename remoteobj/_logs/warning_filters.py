"""The caller's warning filters in a worker, so that what it would not show is not even sent.

They stand behind the worker's own, and only ever drop a warning: the caller decides on the rest.
"""

from __future__ import annotations

import builtins
import re
import sys
import warnings
from typing import Any, Optional

# Action, message, the category's module and name, module, line. A pattern comes with its flags.
_Pattern = Optional[tuple[str, int]]
Filter = tuple[str, _Pattern, tuple[str, str], _Pattern, int]

_OUR_MODULES = r"remoteobj\."

# Then `catch_warnings` keeps its filters in a context variable, and not in `warnings.filters`.
IS_CONTEXT_AWARE = bool(getattr(sys.flags, "context_aware_warnings", False))


class _ByName(type):
    """Stands for a category, which the worker need not import for that."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _name_of(cls) in map(_name_of, other.__mro__)


_START = "always", None, _ByName("NoWarning", (), {}), None, 0  # Marks where the caller's begin.


def active_filters() -> Any:
    """The very list that decides on a warning in this thread or task."""
    if IS_CONTEXT_AWARE:
        return warnings._get_filters()  # type: ignore[attr-defined]
    return warnings.filters


def describe_filters() -> list[Filter]:
    last = warnings.defaultaction, None, Warning, None, 0  # type: ignore[attr-defined]
    return [
        (action, _describe(message), _name_of(category), _describe(module), int(line))
        for action, message, categories, module, line in (*active_filters(), last)
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


def keep_only_errors() -> None:
    """Of the filters that a worker starts with. Its object may count on catching an "error"."""
    # A fork of the caller may begin inside `catch_warnings`. All its threads get that one list.
    filters = warnings.filters = active_filters()
    if _START in filters:  # Its caller is a worker too.
        del filters[filters.index(_START) :]
    while filters and filters[-1][0] != "error":
        filters.pop()
    follow_filters([])


def follow_filters(described: list[Filter]) -> None:
    filters = active_filters()
    start = filters.index(_START) if _START in filters else len(filters)
    filters[start:] = _START, *map(_rebuild, described)
    warnings.simplefilter(
        "always", append=True
    )  # Which also makes Python forget what it has shown.


def may_show_repeats(described: list[Filter], category: type) -> bool:
    names = set(map(_name_of, category.__mro__))
    for action, message, name, module, line in described:
        if name in names and action in ("always", "all", "error"):
            return True
        if name in names and not (message or module or line):
            return False
    return True


def _rebuild(described: Filter) -> tuple[Any, ...]:
    action, message, (home, name), module, line = described
    category = _ByName(name, (), {"__module__": home})
    if home == "builtins":
        category = getattr(builtins, name, category)
    if module and action != "ignore":  # A warning about our code will be shown as the user's.
        pattern, flags = module
        module = f"{pattern}|{_OUR_MODULES}", flags
    action = "always" if action in ("error", "all") else action
    return action, message and re.compile(*message), category, module and re.compile(*module), line


def _describe(pattern: Any) -> _Pattern:
    if isinstance(pattern, str):  # As in Python's own filters, where it must match exactly.
        return re.escape(pattern) + r"\Z", 0
    return pattern and (str(pattern.pattern), int(pattern.flags))


def _name_of(category: type) -> tuple[str, str]:
    return str(category.__module__), category.__name__
