"""Copies the caller's warning filters to a worker, so that it sends no warning that is ignored.

In the worker, the copies come behind the filters that its own code has set:

    the worker's own filters │ `_SEPARATOR` │ the caller's filters │ "always"

The copies only ever drop a warning. The caller decides what happens to the rest, so its "error"
filter raises in the caller, and not in the middle of the worker's code.
"""

from __future__ import annotations

import builtins
import re
import sys
import warnings
from typing import Any, Optional

# The text and the flags of a regular expression, or `None` to match anything.
_Pattern = Optional[tuple[str, int]]
# The name of a class's module, and the name of the class.
_ClassName = tuple[str, str]
# An entry of `warnings.filters` in plain values: action, message, category, module and line.
Filter = tuple[str, _Pattern, _ClassName, _Pattern, int]

_OUR_MODULES = r"remoteobj\."

# If this is true, `catch_warnings` keeps its filters in a context variable, not in `warnings`.
IS_CONTEXT_AWARE = bool(getattr(sys.flags, "context_aware_warnings", False))


class _ByName(type):
    """The metaclass of a substitute for a warning category, which matches by name.

    So a worker can filter a category without importing the module that defines it.
    """

    def __subclasscheck__(cls, other: type) -> bool:
        return _name_of(cls) in [_name_of(base) for base in other.__mro__]


# A filter that matches no warning, and shows where the copies of the caller's filters begin.
_SEPARATOR = "always", None, _ByName("NoWarning", (), {}), None, 0


def active_filters() -> Any:
    """The list of filters that applies in this thread or task: the list itself, not a copy."""
    if IS_CONTEXT_AWARE:
        return warnings._get_filters()  # type: ignore[attr-defined]
    return warnings.filters


def describe_filters() -> list[Filter]:
    """In the caller: its filters in plain values, and then its default action as one more."""
    default = warnings.defaultaction, None, Warning, None, 0  # type: ignore[attr-defined]
    described = []
    for action, message, categories, module, line in (*active_filters(), default):
        if not isinstance(categories, tuple):
            categories = (categories,)
        for category in categories:
            name = _name_of(category)
            described.append((action, _describe(message), name, _describe(module), int(line)))
    return described


def keep_only_errors() -> None:
    """In a new worker: drop the filters that it started with, from behind its last "error" filter.

    The caller's filters take their place. The "error" filters stay, with the filters that make
    exceptions to them, because the object may count on catching such a warning as an exception.
    """
    # A fork of the caller may begin inside `catch_warnings`. All its threads get that one list.
    filters = active_filters()
    warnings.filters = filters
    if _SEPARATOR in filters:  # This process was forked from a caller that is a worker too.
        del filters[filters.index(_SEPARATOR) :]
    while filters and filters[-1][0] != "error":
        filters.pop()
    follow_filters([])


def follow_filters(described: list[Filter]) -> None:
    """In a worker: replace the copies of the caller's filters."""
    filters = active_filters()
    start = filters.index(_SEPARATOR) if _SEPARATOR in filters else len(filters)
    copies = [_rebuild(each) for each in described]
    filters[start:] = [_SEPARATOR, *copies]
    # This call also makes Python forget which warnings it has shown.
    warnings.simplefilter("always", append=True)


def may_show_repeats(described: list[Filter], category: type) -> bool:
    """Whether the caller, with these filters, might act on a repeat of a warning in `category`."""
    names = {_name_of(base) for base in category.__mro__}
    for action, message, name, module, line in described:
        if name not in names:
            continue
        if action in ("always", "all", "error"):
            return True
        if not (message or module or line):  # This filter takes all that are left in the category.
            return False
    return True


def _rebuild(described: Filter) -> tuple[Any, ...]:
    """Make the worker's copy of one of the caller's filters."""
    action, message, (category_module, category_name), module, line = described
    category = _ByName(category_name, (), {"__module__": category_module})
    if category_module == "builtins":
        category = getattr(builtins, category_name, category)
    if module and action != "ignore":
        # The caller shows a warning about our code as the user's, so this filter may apply there.
        pattern, flags = module
        module = f"{pattern}|{_OUR_MODULES}", flags
    # It is the caller that raises an error. "all" is a name for "always" that older Pythons lack.
    if action in ("error", "all"):
        action = "always"
    return action, _compile(message), category, _compile(module), line


def _describe(pattern: Any) -> _Pattern:
    if isinstance(pattern, str):  # Python's default filters have text that must match exactly.
        return re.escape(pattern) + r"\Z", 0
    if not pattern:
        return None
    return str(pattern.pattern), int(pattern.flags)


def _compile(pattern: _Pattern) -> re.Pattern[str] | None:
    return re.compile(*pattern) if pattern else None


def _name_of(category: type) -> _ClassName:
    return str(category.__module__), category.__name__
