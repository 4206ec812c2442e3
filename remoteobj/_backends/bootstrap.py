"""What a new interpreter needs to build an object as the caller would have."""

import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec
from typing import Any

from remoteobj._backends.base import Factory
from remoteobj._wire.serialize import (
    PICKLING_ERRORS,
    Sealed,
    dumps,
    dumps_carefully,
    seal,
    serialization_error,
    unseal,
)

_REGISTRIES = "gymnasium", "textworld.gym"


@dataclass(frozen=True)
class Bootstrap:
    """Builds the object when called. The user's code stays pickled until its imports can work."""

    search_path: list[str]
    module_files: dict[str, str | None]
    log_level: int
    registered_envs: dict[str, list[Sealed]]
    initializer: Sealed
    factory: Sealed

    def __call__(self) -> Any:
        sys.path += [folder for folder in self.search_path if folder not in sys.path]
        sys.meta_path.append(_FinderOfLastResort(self.module_files))
        logging.root.setLevel(self.log_level)
        if logging.lastResort:
            logging.lastResort.setLevel(logging.NOTSET)
        if initializer := _open(self.initializer, "initializer"):
            initializer()
        factory = _open(self.factory, "factory")
        _register(self.registered_envs)
        return factory()


def make_bootstraps(
    factories: Sequence[Factory], initializer: Callable[[], object] | None
) -> tuple[list[Bootstrap], set[str]]:
    """Return a bootstrap for each factory, and the modules that they all will import."""
    registered = _registered_envs()
    modules = set(registered)
    known: dict[bytes, bytes] = {}  # What several factories refer to is held once.
    setup = _seal(initializer, "initializer", set(), known)
    shared = list(sys.path), _module_files(), logging.root.level, registered, setup
    sealed = [_seal(factory, "factory", modules, known) for factory in factories]
    return [Bootstrap(*shared, factory) for factory in sealed], modules - {"__main__"}


def _seal(value: object, name: str, modules: set[str], known: dict[bytes, bytes]) -> Sealed:
    try:
        return seal(dumps_carefully(value, modules), known)
    except PICKLING_ERRORS as error:
        attempt = f"pickle the {name} (build what cannot be pickled inside it)"
        raise serialization_error(attempt, error) from error


def _open(packet: Sealed, name: str) -> Any:
    try:
        return unseal(packet)
    except PICKLING_ERRORS as error:
        raise serialization_error(f"unpickle the {name}", error) from error


def _registered_envs() -> dict[str, list[Sealed]]:
    """What the caller has registered, so that a factory need only name an id."""
    registered: dict[str, list[Sealed]] = {}
    for module in _REGISTRIES:
        for env_id, spec in list(getattr(sys.modules.get(module), "registry", {}).items()):
            with suppress(*PICKLING_ERRORS):  # One env that cannot travel must not stop the rest.
                registered.setdefault(module, []).append(seal(dumps((env_id, _lazily(spec)))))
    return registered


def _lazily(spec: Any) -> Any:
    """Name an importable entry point, so that a worker imports only the envs that it makes."""
    entry: Any = getattr(spec, "entry_point", None)
    if not isinstance(entry, type) or entry.__module__ == "__main__":
        return spec
    module, name = entry.__module__, entry.__name__
    importable = getattr(sys.modules.get(module), name, None) is entry
    return replace(spec, entry_point=f"{module}:{name}") if importable else spec


def _register(registered: dict[str, list[Sealed]]) -> None:
    for module, packets in registered.items():
        # Making one of these envs imports its package, which registers them all again.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for packet in packets:
            with suppress(*PICKLING_ERRORS):
                importlib.import_module(module).registry.update([unseal(packet)])


def _module_files() -> dict[str, str | None]:
    """Where the user's own modules are; `None` for the packages above them."""
    files: dict[str, str | None] = {}
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError, KeyError, TypeError):
            # Not getattr, which would make a lazy module import everything.
            file = object.__getattribute__(module, "__dict__")["__file__"]
            installed = file.startswith((sys.prefix, sys.base_prefix))
            if file.endswith(".py") and not installed and name != "__main__":
                files[name] = file
                while name := name.rpartition(".")[0]:
                    files.setdefault(name, None)
    return files


class _FinderOfLastResort:
    """Finds modules that the caller loaded by file name, as pytest and plug-in systems do."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        if (file := self._files[name]) is None:
            return ModuleSpec(name, None, is_package=True)
        return importlib.util.spec_from_file_location(name, file)
