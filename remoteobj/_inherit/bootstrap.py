"""What a new interpreter needs in order to build an object as the caller would have.

This is what `multiprocessing` gives a spawned child, except that the script is not run again: see
`_wire/script.py`. The table in docs/workers.md lists it all.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from remoteobj._errors import SerializationError
from remoteobj._inherit import imports, module_values, nesting, registries, seeding, sharing
from remoteobj._system.modules import after_import
from remoteobj._system.root_seeds import Seeds
from remoteobj._wire import foreign, script
from remoteobj._wire.multiprocessing_internals import SharedFds, spawning
from remoteobj._wire.serialize import (
    PICKLING_ERRORS,
    Sealed,
    seal,
    serialization_error,
    unseal,
)

_LARGEST_GLOBAL = 2**20  # That a class may use, and still be sent when nothing refers to it.


class CallerState(NamedTuple):
    argv: list[str]
    search_path: list[str]
    module_files: dict[str, str | None]
    module_values: list[module_values.ModuleValues]
    registries: registries.Registries
    origins: str  # See `nesting.py`.
    script_depth: int
    script_attributes: dict[str, Any]
    script_classes: dict[str, Sealed]  # In case a worker looks one up by name, as `pickle` does.
    authkey: bytes | None
    start_method: str | None


@dataclass(frozen=True)
class Bootstrap:
    """Builds the object when called. The user's code stays pickled until its imports can work."""

    caller: CallerState
    seeds: Seeds
    shares_imports: bool
    is_first: bool
    initializer: Sealed
    factory: Sealed

    def __call__(self) -> Any:
        _adopt(self.caller)
        if self.is_first:
            imports.log_unshared()
        seeding.seed_streams(self.seeds)
        module_values.adopt(self.caller.module_values, reports=self.is_first)
        if initializer := _open(self.initializer, "initializer"):
            initializer()
        factory = _open(self.factory, "factory")
        if self.shares_imports:  # Again, so that it does not show whether they were shared.
            seeding.seed_streams(self.seeds)
        registries.write_registries(self.caller.registries)
        built = factory()
        nesting.is_built = True
        return built


class Bootstraps:
    """Those of one group of workers. Without `fds`, nothing can be shared with the workers.

    With an `other_version` of Python, they are in another environment. `variables` are the
    environment variables that the user has given them other values of.
    """

    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        initializer: Callable[[], object] | None,
        fds: SharedFds | None = None,
        other_version: tuple[int, ...] | None = None,
        variables: Sequence[str] = (),
    ) -> None:
        script.find_if_spawned()
        script.has_workers = True
        can_fork = os.name == "posix" and other_version is None
        self._advice = f", or {sharing.FORK_ADVICE}" if can_fork else ""
        self._fds = fds
        self._caller = _describe_caller(other_version is not None, list(variables))
        self._version = (other_version or foreign.VERSION)[:2]
        self._seeds = seeding.LaunchSeeds()
        self._modules = set(self._caller.registries)
        self._has_started = False
        known: dict[bytes, bytes] = {}  # What several factories refer to is held once.
        with spawning(fds):
            self._initializer = self._seal(initializer, "initializer", known)
            self._factories = [self._seal(factory, "factory", known) for factory in factories]
        # The modules that every worker would import, if those may be imported once for all.
        self._shares_imports = len(factories) > 1 and initializer is None
        importable = sorted(self._modules.difference(script.MAIN_NAMES))
        if any(values.names for values in self._caller.module_values):
            importable = list(filter(module_values.can_be_imported_early, importable))
        self.common_modules = importable if self._shares_imports else []

    def for_worker(self, index: int) -> Bootstrap:
        seeds = self._seeds.for_worker(index)
        own = self._initializer, self._factories[index]
        is_first, self._has_started = not self._has_started, True
        return Bootstrap(self._caller, seeds, self._shares_imports, is_first, *own)

    def _seal(self, value: object, name: str, known: dict[bytes, bytes]) -> Sealed:
        pickler = sharing.FactoryPickler()
        pickler.fds = self._fds
        try:
            sealed = seal(pickler.bundle(value), known)
        except PICKLING_ERRORS as error:
            advice = f"build what cannot be pickled inside it{self._advice}"
            raise serialization_error(f"pickle the {name} ({advice})", error) from error
        if pickler.has_code and self._version != foreign.VERSION:
            reason = foreign.code_mismatch(foreign.VERSION, self._version)
            raise SerializationError(f"could not send the {name}: {reason}")
        self._modules |= pickler.modules
        return sealed


def _describe_caller(is_foreign: bool, variables: list[str]) -> CallerState:
    main, classes = script.namespace(), {}
    for name, value in list(main.items()):
        if issubclass(type(value), type) and value.__module__ in script.MAIN_NAMES:
            with suppress(*PICKLING_ERRORS):
                classes[name] = seal(sharing.FactoryPickler(_LARGEST_GLOBAL).bundle(value))
    multiprocessing: Any = sys.modules.get("multiprocessing")
    module_files = imports.module_files()
    own_modules = [name for name, file in module_files.items() if file]
    return CallerState(
        argv=list(map(str, sys.argv)),
        search_path=[] if is_foreign else list(sys.path),
        module_files={} if is_foreign else module_files,
        module_values=module_values.describe(own_modules, is_foreign, variables),
        registries=registries.read_registries(only_users=is_foreign),
        origins=nesting.origins_for_workers(),
        script_depth=script.depth,
        script_attributes={name: main[name] for name in ("__file__", "__package__") if name in main}
        | (
            {"__name__": script.SPAWNED_NAME} if main.get("__name__") == script.SPAWNED_NAME else {}
        ),
        script_classes=classes,
        authkey=multiprocessing and bytes(multiprocessing.current_process().authkey),
        start_method=multiprocessing and multiprocessing.get_start_method(allow_none=True),
    )


def _adopt(caller: CallerState) -> None:
    os.environ[nesting.VARIABLE] = caller.origins  # A worker on Ray does not have it yet.
    sys.argv[:] = caller.argv
    sys.path += [folder for folder in caller.search_path if folder not in sys.path]
    sys.meta_path.append(imports.FinderOfLastResort(caller.module_files))
    _replace_main(caller)

    def set_up(multiprocessing: Any) -> None:
        multiprocessing.current_process().authkey = caller.authkey
        if caller.start_method:
            multiprocessing.set_start_method(caller.start_method, force=True)

    if caller.authkey is not None:
        after_import("multiprocessing", set_up)


def _replace_main(caller: CallerState) -> None:
    def find_class(name: str) -> Any:
        if name not in caller.script_classes:
            raise AttributeError(
                f"this worker has no {name!r} from your script: it has only what the functions "
                "that were sent to it refer to. Refer to it in one, or move it to a module"
            )
        values, fingerprints = dict(vars(main)), dict(script.received)
        found = unseal(caller.script_classes[name])
        vars(main).update(values)  # The globals that came with it are those of the start.
        script.received.update(fingerprints)
        return found

    main, package = ModuleType("__main__"), caller.script_attributes.get("__package__")
    # A spec of such a name keeps `multiprocessing` from running the script in its own children.
    spec = ModuleSpec(f"{package}.__main__" if package else "__main__", None)
    vars(main).update(caller.script_attributes, __spec__=spec, __getattr__=find_class)
    script.replace_main(main)
    script.depth = caller.script_depth + 1


def _open(sealed: Sealed, name: str) -> Any:
    try:
        return unseal(sealed)
    except PICKLING_ERRORS as error:
        raise serialization_error(f"unpickle the {name}", error) from error
