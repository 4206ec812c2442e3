"""The user's script, as a worker has it: one namespace, which is the worker's `__main__`.

The script never runs there. Each of its functions arrives with the globals that it uses, and with
a fingerprint of each. A global is replaced only if its fingerprint is new, so what a worker has
changed stays changed until the caller changes it too.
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
from remoteobj._wire.foreign import cloudpickle
from remoteobj._wire.views import is_shared_memory

Fingerprints = dict[str, object]

SPAWNED_NAME = "__mp_main__"  # The script's, where `multiprocessing` has run it again.
MAIN_NAMES = "__main__", SPAWNED_NAME
CACHED_FUNCTION = type(functools.cache(len))
_CODE = type, FunctionType, ModuleType, CACHED_FUNCTION
_COPY = "_remoteobj_copy"  # Marks the globals of a function that a worker has sent back.

depth = 0  # How many callers there are above this process.
has_workers = False
received: Fingerprints = {}
_spawned_globals: dict[str, Any] = {}
_replaced_mains: list[ModuleType] = []  # Their code is still running.
_serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_next_serial = itertools.count()  # Unlike an id, never that of an earlier definition.


def namespace() -> dict[str, Any]:
    return _spawned_globals or vars(sys.modules["__main__"])


def find_if_spawned() -> None:
    """In a child of `multiprocessing`, have the script's code sent as it is from any other."""
    global _spawned_globals
    module = sys.modules.get(SPAWNED_NAME)
    if module and module.__name__ == SPAWNED_NAME and not _spawned_globals:
        cloudpickle.register_pickle_by_value(module)
        # The module has only a copy of the globals that its functions use.
        functions = [each for each in vars(module).values() if type(each) is FunctionType]
        used = [each.f_globals for each in frames()] + [each.__globals__ for each in functions]
        own = (each for each in used if each.get("__name__") == SPAWNED_NAME)
        _spawned_globals = next(own, vars(module))


def replace_main(module: ModuleType) -> None:
    global _spawned_globals
    _replaced_mains.append(sys.modules["__main__"])
    sys.modules.update(dict.fromkeys(MAIN_NAMES, module))
    if module.__name__ == SPAWNED_NAME:
        cloudpickle.register_pickle_by_value(module)
    _spawned_globals = {}


def is_scripts(function: FunctionType) -> bool:
    return function.__globals__.get("__name__") in MAIN_NAMES and _COPY not in function.__globals__


def own_name(definition: Any) -> dict[str, Any]:
    """The global that names a top-level function or class of the script, if it is one."""
    name = definition.__qualname__
    is_named = definition.__module__ in MAIN_NAMES and namespace().get(name) is definition
    return {name: definition} if is_named else {}


class Globals:
    """Unpickles as a worker's script namespace; anywhere else, as a dict that is no one's."""

    def __init__(self, module_attributes: dict[str, Any]) -> None:
        self._attributes = module_attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _choose_globals, (depth, self._attributes | {_COPY: True})


def _choose_globals(senders_depth: int, copy: dict[str, Any]) -> dict[str, Any]:
    return namespace() if senders_depth < depth else copy


def merge(
    target: dict[str, Any], values: dict[str, Any], fingerprints: Fingerprints
) -> dict[int, Any]:
    """Return the globals that were kept, by the id of the copy that came for each."""
    if target is not namespace():
        target.update(values)
        return {}
    kept = {}
    for name, value in values.items():
        if name not in target or received.get(name) != fingerprints[name]:
            target[name], received[name] = value, fingerprints[name]
        elif not any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1]):  # A sentinel, say.
            kept[id(value)] = target[name]
    return kept


def use_own_objects(function: FunctionType, kept: dict[int, Any]) -> None:
    """Or a default such as `MISSING` would not be the global of that name."""
    if function.__defaults__:
        function.__defaults__ = tuple(kept.get(id(each), each) for each in function.__defaults__)
    if defaults := function.__kwdefaults__:
        defaults.update({name: kept.get(id(each), each) for name, each in defaults.items()})


class Singleton:
    """Unpickles as the worker's own instance of a package's object, such as `loguru.logger`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        return resolve_name, (self.name,)


def as_singleton(value: object) -> Singleton | None:
    """For a global that cannot be copied."""
    package = str(type(value).__module__).partition(".")[0]
    names = vars(sys.modules[package]) if imported(package) and package not in MAIN_NAMES else {}
    return next((Singleton(f"{package}:{n}") for n, each in names.items() if each is value), None)


class TooLarge(Exception):
    pass


def fingerprint(value: Any, most_bytes: int = sys.maxsize) -> bytes:
    """Differs whenever `value` has been changed or replaced. Raises if it cannot be pickled."""
    import hashlib  # Here, because most workers start without it.

    digest = hashlib.sha1(usedforsecurity=False)

    def write(data: Any) -> None:
        nonlocal most_bytes
        if (most_bytes := most_bytes - memoryview(data).nbytes) < 0:
            raise TooLarge
        digest.update(data.raw() if isinstance(data, PickleBuffer) else data)

    _Fingerprinter(SimpleNamespace(write=write), 5).dump(value)
    return digest.digest()


class _Fingerprinter(cloudpickle.Pickler):  # type: ignore[misc]
    """Its pickles are never loaded. Code stands for itself, without the globals that it uses."""

    def reducer_override(self, value: Any) -> Any:
        if is_shared_memory(value):  # A write there is no reason to send a copy.
            return int, (id(value),)
        if value is int or not issubclass(type(value), _CODE):
            return reduce_cached(value)
        serial = _serials.setdefault(value, next(_next_serial))
        if type(value) is not FunctionType or not (is_scripts(value) or "<" in value.__qualname__):
            return int, (serial,)
        closure = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # An empty one.
                closure.append(cell.cell_contents)
        return int, (serial,), (closure, value.__defaults__, value.__kwdefaults__, vars(value))


def reduce_cached(value: Any) -> Any:
    """What `functools` makes of a script's function, with an empty cache; or `NotImplemented`."""
    if type(value) is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if type(value) is CACHED_FUNCTION:
        found: Any = None if value.__module__ in MAIN_NAMES else sys.modules.get(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is not value:
            return _cache, (value.__wrapped__, value.cache_parameters())
    return NotImplemented


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
