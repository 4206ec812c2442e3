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

from remoteobj._proxy.backend import Factory
from remoteobj._wire.pickling import (
    PICKLING_ERRORS,
    Packet,
    dumps,
    dumps_carefully,
    seal,
    serialization_error,
    unseal,
)


@dataclass(frozen=True)
class Recipe:
    """Builds the object when called. The user's code stays pickled until its imports can work."""

    search_path: list[str]
    module_files: dict[str, str | None]
    log_level: int
    gymnasium_specs: list[Packet]
    initializer: Packet
    factory: Packet

    def __call__(self) -> Any:
        sys.path += [folder for folder in self.search_path if folder not in sys.path]
        sys.meta_path.append(_FinderOfLastResort(self.module_files))
        logging.root.setLevel(self.log_level)
        if logging.lastResort:
            logging.lastResort.setLevel(logging.NOTSET)
        if initializer := _open(self.initializer, "initializer"):
            initializer()
        factory = _open(self.factory, "factory")
        _register(self.gymnasium_specs)
        return factory()


def write_recipes(
    factories: Sequence[Factory], initializer: Callable[[], object] | None
) -> tuple[list[Recipe], set[str]]:
    """Return a recipe for each factory, and the modules that they all will import."""
    specs = _gymnasium_specs()
    setup = _close(initializer, "initializer", set())
    shared = list(sys.path), _module_files(), logging.root.level, specs, setup
    modules = {"gymnasium"} if specs else set()
    recipes = [Recipe(*shared, _close(factory, "factory", modules)) for factory in factories]
    return recipes, modules - {"__main__"}


def _close(value: object, name: str, modules: set[str]) -> Packet:
    try:
        return seal(dumps_carefully(value, modules))
    except PICKLING_ERRORS as error:
        attempt = f"pickle the {name} (build what cannot be pickled inside it)"
        raise serialization_error(attempt, error) from error


def _open(packet: Packet, name: str) -> Any:
    try:
        return unseal(packet)
    except PICKLING_ERRORS as error:
        raise serialization_error(f"unpickle the {name}", error) from error


def _gymnasium_specs() -> list[Packet]:
    """The caller's registered envs, so that a factory need only name an id."""
    specs = []
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    for spec in list(registry.values()):
        with suppress(*PICKLING_ERRORS):  # One env that cannot travel must not stop the others.
            packet = seal(dumps(spec))
            entry = spec.entry_point
            if isinstance(entry, type) and b"cloudpickle" not in packet[0]:
                # By name, so that a worker imports only the envs that it makes.
                name = f"{entry.__module__}:{entry.__qualname__}"
                if "." not in entry.__qualname__:
                    packet = seal(dumps(replace(spec, entry_point=name)))
            specs.append(packet)
    return specs


def _register(specs: list[Packet]) -> None:
    if not specs or importlib.util.find_spec("gymnasium") is None:
        return
    registry = importlib.import_module("gymnasium").registry
    # Making one of them imports its package, which registers them all again.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for packet in specs:
        with suppress(*PICKLING_ERRORS):
            spec = unseal(packet)
            registry[spec.id] = spec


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
