"""The globals of the user's script, as a worker has them.

The script never runs in a worker. Instead, each of its functions arrives with the globals that it
uses (see `code_pickler.py`), and these are merged into one namespace: the worker's `__main__`.

Each global comes with a *fingerprint*, which is a hash of its value in the caller. The worker
replaces its own global only if the fingerprint differs from the last one that it received. So what
a worker has changed stays changed, until the caller changes it too.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pickle import PickleBuffer
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from remoteobj._system.modules import frames, imported
from remoteobj._wire.arrays import is_shared_memory
from remoteobj._wire.foreign import cloudpickle

Fingerprints = dict[str, object]  # By the name of the global.

SPAWNED_NAME = "__mp_main__"  # The script's `__name__`, where `multiprocessing` has run it again.
MAIN_NAMES = ("__main__", SPAWNED_NAME)
CACHED_FUNCTION = type(functools.cache(len))
_CODE_CLASSES = (type, FunctionType, ModuleType, CACHED_FUNCTION)
# This key is in the globals of a function that a worker has sent back. Such a function has a
# private copy of its globals, so it no longer counts as the script's.
_IS_COPY = "_remoteobj_copy"

depth = 0  # How many callers are above this process: 0 in the user's program, 1 in its workers.
has_workers = False  # Whether this process has started workers.
received: Fingerprints = {}  # In a worker, the last fingerprint that came for each global.

_spawned_globals: dict[str, Any] = {}  # The script's globals, in a child of `multiprocessing`.
_replaced_mains: list[ModuleType] = []  # These are kept alive because their code is still running.
# A number for each function, class and module that has been part of a fingerprint. Unlike an id,
# the number is never given again to a later definition.
_serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_next_serial = itertools.count()


# Finding the script


def namespace() -> dict[str, Any]:
    """Return the script's globals in this process."""
    return _spawned_globals or vars(sys.modules["__main__"])


def find_if_spawned() -> None:
    """If `multiprocessing` spawned this process, arrange to send the script's code by value."""
    global _spawned_globals
    module = sys.modules.get(SPAWNED_NAME)
    if module and module.__name__ == SPAWNED_NAME and not _spawned_globals:
        cloudpickle.register_pickle_by_value(module)
        _spawned_globals = _true_globals(module)


def _true_globals(module: ModuleType) -> dict[str, Any]:
    """Find the globals that a spawned script's functions use. Its module has only a copy."""
    candidates = [frame.f_globals for frame in frames()]
    candidates += [each.__globals__ for each in vars(module).values() if type(each) is FunctionType]
    for candidate in candidates:
        if candidate.get("__name__") == SPAWNED_NAME:
            return candidate
    return vars(module)


def replace_main(module: ModuleType) -> None:
    """In a new worker, make `module` the one that receives the script's globals."""
    global _spawned_globals
    _replaced_mains.append(sys.modules["__main__"])
    for name in MAIN_NAMES:
        sys.modules[name] = module
    if module.__name__ == SPAWNED_NAME:
        cloudpickle.register_pickle_by_value(module)
    _spawned_globals = {}


def is_script_function(function: FunctionType) -> bool:
    """Whether a function's globals are those of the script."""
    own_globals = function.__globals__
    return own_globals.get("__name__") in MAIN_NAMES and _IS_COPY not in own_globals


def global_for(definition: Any) -> dict[str, Any]:
    """Return `{name: definition}` for a top-level function or class of the script, or else `{}`."""
    name = definition.__qualname__
    if definition.__module__ in MAIN_NAMES and namespace().get(name) is definition:
        return {name: definition}
    return {}


# Sending and receiving globals


class Globals:
    """Stands for the script's namespace in a pickle.

    In a worker it unpickles as the worker's `namespace()`. On the way back to a caller, it
    unpickles as a new dict, so that a worker never changes the globals of the user's program.
    """

    def __init__(self, module_attributes: dict[str, Any]) -> None:
        self._attributes = module_attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _choose_globals, (depth, self._attributes | {_IS_COPY: True})


def _choose_globals(senders_depth: int, copy: dict[str, Any]) -> dict[str, Any]:
    is_from_caller = senders_depth < depth
    return namespace() if is_from_caller else copy


def merge(
    target: dict[str, Any], values: dict[str, Any], fingerprints: Fingerprints
) -> dict[int, Any]:
    """Put the globals that have arrived into `target`, except those that the caller did not change.

    Return the globals that were kept and that compare by identity, as a sentinel does. Each is
    listed under the id of the copy that arrived for it.
    """
    if target is not namespace():
        target.update(values)
        return {}
    kept = {}
    for name, value in values.items():
        if name not in target or received.get(name) != fingerprints[name]:
            target[name] = value
            received[name] = fingerprints[name]
        elif _compares_by_identity(value):
            kept[id(value)] = target[name]
    return kept


def _compares_by_identity(value: object) -> bool:
    classes_below_object = type(value).__mro__[:-1]
    return not any("__eq__" in vars(cls) for cls in classes_below_object)


def use_kept_defaults(function: FunctionType, kept: dict[int, Any]) -> None:
    """Replace a function's defaults by the globals that `merge` has kept in their place.

    Otherwise, in `def f(x=MISSING)`, the default would not be the worker's global `MISSING`.
    """
    if function.__defaults__:
        function.__defaults__ = tuple(kept.get(id(each), each) for each in function.__defaults__)
    keyword_defaults = function.__kwdefaults__ or {}
    for name, default in keyword_defaults.items():
        keyword_defaults[name] = kept.get(id(default), default)


class Singleton:
    """Unpickles as the worker's own instance of a package's object, such as `loguru.logger`."""

    def __init__(self, name: str) -> None:
        self.name = name  # In the form "package:attribute".

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name  # Here, because most workers start without it.

        return resolve_name, (self.name,)


def as_singleton(value: object) -> Singleton | None:
    """Return a way to send an unpicklable global by name, if the package of its class has one."""
    package = str(type(value).__module__).partition(".")[0]
    if not imported(package) or package in MAIN_NAMES:
        return None
    for name, attribute in vars(sys.modules[package]).items():
        if attribute is value:
            return Singleton(f"{package}:{name}")
    return None


def reduce_cached(value: Any) -> Any:
    """Reduce a `cached_property`, or a cached function that cannot be imported, without its cache.

    Return `NotImplemented` for any other value.
    """
    if type(value) is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if type(value) is CACHED_FUNCTION and not is_importable(value):
        return _make_cached, (value.__wrapped__, value.cache_parameters())
    return NotImplemented


def _make_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def is_importable(definition: Any) -> bool:
    """Whether a worker can find a function or class by its module and qualified name."""
    if definition.__module__ in MAIN_NAMES:
        return False
    found = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


# Fingerprints


class TooLarge(Exception):
    """Stops the pickling of a value that has turned out to be over a limit."""


def fingerprint(value: Any, most_bytes: int = sys.maxsize) -> bytes:
    """Return a hash that differs whenever `value` has been changed or replaced.

    Raise `TooLarge` if the value's pickle has more than `most_bytes`, and pickle's own error if the
    value cannot be pickled.
    """
    import hashlib  # Here, because most workers start without it.

    digest = hashlib.sha1(usedforsecurity=False)
    bytes_left = most_bytes

    def write(data: Any) -> None:
        nonlocal bytes_left
        bytes_left -= memoryview(data).nbytes
        if bytes_left < 0:
            raise TooLarge
        if isinstance(data, PickleBuffer):
            data = data.raw()
        digest.update(data)

    _Fingerprinter(SimpleNamespace(write=write), 5).dump(value)
    return digest.digest()


class _Fingerprinter(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes pickles that are only hashed, and never loaded.

    Code is reduced to its serial number, without the globals that it uses, which have their own
    fingerprints. A reduce tuple must begin with something callable, and `int` serves as that.
    """

    def reducer_override(self, value: Any) -> Any:
        if is_shared_memory(value):  # A write to shared memory is no reason to send a copy.
            return int, (id(value),)
        if value is int:  # Reducing `int` by way of `int` would never end.
            return NotImplemented
        if not issubclass(type(value), _CODE_CLASSES):
            return reduce_cached(value)
        serial = _serials.setdefault(value, next(_next_serial))
        if type(value) is FunctionType:
            is_lambda_or_local = "<" in value.__qualname__
            if is_lambda_or_local or is_script_function(value):
                return int, (serial,), _changeable_state(value)
        return int, (serial,)


def _changeable_state(function: FunctionType) -> tuple[Any, ...]:
    """Return what travels with a function and can change after the function is defined."""
    closure = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            closure.append(cell.cell_contents)
    return closure, function.__defaults__, function.__kwdefaults__, vars(function)
