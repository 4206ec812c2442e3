"""Everything that we rely on in cloudpickle and that cloudpickle does not promise to keep.

That is a few private names, and the layout of the reduce tuples that it makes for functions and
classes. If a new version of cloudpickle moves one of them, only this module has to change.
`tests/wire/test_private_parts.py` has a test for each.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from remoteobj._wire.foreign import cloudpickle

# The package exports only the public names of this module.
_implementation = sys.modules[cloudpickle.Pickler.__module__]

_LENGTH_WITH_STATE_SETTER = 6  # The longest form of a reduce tuple that pickle accepts.

# Returns the names of the modules that were given to `cloudpickle.register_pickle_by_value`.
modules_sent_by_value: Callable[[], set[str]] = cloudpickle.list_registry_pickle_by_value


class FunctionParts(NamedTuple):
    """How cloudpickle would rebuild a function, with the function's globals taken out."""

    make: Callable[..., FunctionType]  # Makes an empty function. See `arguments_with`.
    arguments: tuple[Any, ...]
    # `__name__`, `__file__` and the like. One pickler gives the same dict to all the functions of
    # a module, and cloudpickle would use that dict as their `__globals__`.
    module_attributes: dict[str, Any]
    used_globals: dict[str, Any]  # The globals that the function's code refers to.
    state: Any
    set_state: Callable[[FunctionType, Any], None]  # Fills the empty function from `state`.

    def arguments_with(self, namespace: object) -> tuple[Any, ...]:
        """Return the arguments for `make` that give the function `namespace` as its globals."""
        code, _, *others = self.arguments
        return (code, namespace, *others)


class ClassParts(NamedTuple):
    """How cloudpickle would rebuild a class."""

    # Makes an empty class, or returns the existing class if this process knows its `tracking_id`.
    make: Callable[..., type]
    arguments: tuple[Any, ...]
    state: Any
    set_state: Callable[[type, Any], None]  # Gives the class its methods and other attributes.


def split_function(reduction: tuple[Any, ...]) -> FunctionParts:
    """Take apart cloudpickle's reduce tuple for a function that is sent by value."""
    make, arguments, (attributes, slots), _, _, set_state = reduction
    return FunctionParts(
        make=make,
        arguments=arguments,
        module_attributes=arguments[1],
        used_globals=slots["__globals__"],
        state=(attributes, slots | {"__globals__": {}}),
        set_state=set_state,
    )


def split_class(reduction: tuple[Any, ...]) -> ClassParts | None:
    """Take apart cloudpickle's reduce tuple for a class that is sent by value.

    Return `None` for the shorter tuple of a built-in class that has no name, such as `NoneType`.
    """
    if len(reduction) != _LENGTH_WITH_STATE_SETTER:
        return None
    make, arguments, state, _, _, set_state = reduction
    return ClassParts(make, arguments, state, set_state)


def reduce_code(code: CodeType) -> tuple[Callable[..., CodeType], tuple[Any, ...]]:
    """Return a function that rebuilds a code object, and the arguments for that function."""
    make, arguments = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return make, arguments


def is_sent_by_value(function: FunctionType) -> bool:
    """Whether a function travels as code, with its closure and globals, and not by its name."""
    return not _implementation._should_pickle_by_reference(function)


def global_names(code: CodeType) -> Iterable[str]:
    """Return the names of the globals that `code`, or any code nested in it, refers to."""
    names: Iterable[str] = _implementation._extract_code_globals(code)
    return names


def tracking_id(cls: type) -> str | None:
    """Return the id by which both processes know a class, if the class has travelled by value."""
    found: str | None = _implementation._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(cls)
    return found


def tracked_class(class_id: str) -> type | None:
    """Return this process's class for a `tracking_id`, if it has one."""
    found: type | None = _implementation._DYNAMIC_CLASS_TRACKER_BY_ID.get(class_id)
    return found


def is_pickling_for_worker(frame: FrameType) -> bool:
    """Whether remoteobj began the pickle, given the frame that has called a `__reduce_ex__`."""
    while frame.f_globals is vars(_implementation) and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("remoteobj.")
