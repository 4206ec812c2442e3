"""Collecting what a worker inherits from its caller, and putting it in place in the worker.

The caller makes one `Bootstraps` for a group of workers, which gives each worker a `Bootstrap`. The
worker calls that as its factory. It gets what `multiprocessing` gives a spawned child and more,
except that the script is not run again: see `_wire/script.py`.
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
from remoteobj._wire.serialize import PICKLING_ERRORS, Sealed, seal, serialization_error, unseal

# The script's classes are sent in case they are needed, unless they use a global larger than this.
_LARGEST_GLOBAL_BYTES = 2**20


class CallerState(NamedTuple):
    """What all the workers of a group inherit."""

    argv: list[str]
    search_path: list[str]
    module_files: dict[str, str | None]  # See `imports.module_files`.
    module_values: list[module_values.ModuleValues]
    registries: registries.Registries
    origins: str  # See `nesting.py`.
    script_depth: int  # The caller's `script.depth`.
    script_attributes: dict[str, Any]  # `__file__` and the like.
    script_classes: dict[str, Sealed]  # In case a worker looks one up by name, as `pickle` does.
    # These two are from `multiprocessing`. They are `None` if the caller has not imported it.
    authkey: bytes | None
    start_method: str | None


@dataclass(frozen=True)
class Bootstrap:
    """The factory that one worker is given. It prepares the process, and then builds the object.

    The user's code stays pickled until the imports that it needs can work.
    """

    caller: CallerState
    seeds: Seeds
    shares_imports: bool  # Whether modules may have been imported once for the whole group.
    is_first: bool  # Only a group's first worker logs what could not be inherited.
    initializer: Sealed
    factory: Sealed

    def __call__(self) -> Any:
        _adopt(self.caller)
        if self.is_first:
            imports.log_unshared()
        seeding.seed_streams(self.seeds)
        module_values.adopt(self.caller.module_values, reports=self.is_first)
        initializer = _unseal(self.initializer, "initializer")
        if initializer:
            initializer()
        factory = _unseal(self.factory, "factory")
        if self.shares_imports:
            # An import may have drawn random numbers. Seeding again makes the object's draws the
            # same whether or not the imports were in fact shared.
            seeding.seed_streams(self.seeds)
        registries.write_registries(self.caller.registries)
        built = factory()
        nesting.is_built = True
        return built


class Bootstraps:
    """Records the caller's state and factories now, for workers that start now or later.

    Args:
        factories: The user's factory for each worker.
        initializer: The user's function that each worker calls before its factory.
        fds: Collects the descriptors that the workers must inherit. Without it, the factories can
            share nothing that needs a descriptor.
        other_version: The workers' version of Python, if they are in another environment.
        variables: The environment variables for which the user gave the workers other values.

    Attributes:
        common_modules: The modules that may be imported once, before the workers are forked.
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
        is_foreign = other_version is not None
        self._can_fork = os.name == "posix" and not is_foreign
        self._fds = fds
        self._caller = _describe_caller(is_foreign, list(variables))
        self._workers_version = (other_version or foreign.VERSION)[:2]
        self._seeds = seeding.LaunchSeeds()
        self._needed_modules = set(self._caller.registries)
        self._has_started = False

        known: dict[bytes, bytes] = {}  # What several factories refer to is stored only once.
        with spawning(fds):
            self._initializer = self._seal(initializer, "initializer", known)
            self._factories = [self._seal(factory, "factory", known) for factory in factories]

        # An initializer must run before the imports, so with one they cannot be shared.
        self._shares_imports = len(factories) > 1 and initializer is None
        self.common_modules = self._find_common_modules() if self._shares_imports else []

    def for_worker(self, index: int) -> Bootstrap:
        """Return the factory for the next process of the worker with this index."""
        seeds = self._seeds.for_worker(index)
        is_first = not self._has_started
        self._has_started = True
        return Bootstrap(
            caller=self._caller,
            seeds=seeds,
            shares_imports=self._shares_imports,
            is_first=is_first,
            initializer=self._initializer,
            factory=self._factories[index],
        )

    def _seal(self, value: object, name: str, known: dict[bytes, bytes]) -> Sealed:
        """Pickle a factory or the initializer, and record the modules that it needs."""
        pickler = sharing.FactoryPickler()
        pickler.fds = self._fds
        try:
            sealed = seal(pickler.bundle(value), known)
        except PICKLING_ERRORS as error:
            advice = "build what cannot be pickled inside it"
            if self._can_fork:
                advice += f", or {sharing.FORK_ADVICE}"
            raise serialization_error(f"pickle the {name} ({advice})", error) from error
        if pickler.has_code and self._workers_version != foreign.VERSION:
            reason = foreign.code_mismatch(foreign.VERSION, self._workers_version)
            raise SerializationError(f"could not send the {name}: {reason}")
        self._needed_modules |= pickler.modules
        return sealed

    def _find_common_modules(self) -> list[str]:
        names = sorted(self._needed_modules.difference(script.MAIN_NAMES))
        if any(values.names for values in self._caller.module_values):
            return [name for name in names if module_values.can_be_imported_early(name)]
        return names


# In the caller


def _describe_caller(is_foreign: bool, variables: list[str]) -> CallerState:
    script_classes = _seal_script_classes()
    module_files = imports.module_files()
    users_modules = [name for name, file in module_files.items() if file]
    authkey = None
    start_method = None
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing:
        authkey = bytes(multiprocessing.current_process().authkey)
        start_method = multiprocessing.get_start_method(allow_none=True)
    return CallerState(
        argv=[str(argument) for argument in sys.argv],
        # A worker in another environment must not import from ours.
        search_path=[] if is_foreign else list(sys.path),
        module_files={} if is_foreign else module_files,
        module_values=module_values.describe(users_modules, is_foreign, variables),
        registries=registries.read_registries(only_users=is_foreign),
        origins=nesting.origins_for_workers(),
        script_depth=script.depth,
        script_attributes=_script_attributes(),
        script_classes=script_classes,
        authkey=authkey,
        start_method=start_method,
    )


def _seal_script_classes() -> dict[str, Sealed]:
    classes = {}
    for name, value in list(script.namespace().items()):
        if issubclass(type(value), type) and value.__module__ in script.MAIN_NAMES:
            with suppress(*PICKLING_ERRORS):
                pickler = sharing.FactoryPickler(_LARGEST_GLOBAL_BYTES)
                classes[name] = seal(pickler.bundle(value))
    return classes


def _script_attributes() -> dict[str, Any]:
    main = script.namespace()
    names = ["__file__", "__package__"]
    attributes = {name: main[name] for name in names if name in main}
    if main.get("__name__") == script.SPAWNED_NAME:
        attributes["__name__"] = script.SPAWNED_NAME
    return attributes


# In the worker


def _adopt(caller: CallerState) -> None:
    """Put in place the state that imports depend on."""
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
    """Give the worker an empty `__main__`, which unpickles the script's classes on demand."""
    main = ModuleType("__main__")

    def find_class(name: str) -> Any:
        if name not in caller.script_classes:
            raise AttributeError(
                f"this worker has no {name!r} from your script: it has only what the functions "
                "that were sent to it refer to. Refer to it in such a function, or move it to a "
                "module"
            )
        # The class brings globals as they were at the start, which must not replace newer values.
        values = dict(vars(main))
        fingerprints = dict(script.received)
        found = unseal(caller.script_classes[name])
        vars(main).update(values)
        script.received.update(fingerprints)
        return found

    package = caller.script_attributes.get("__package__")
    # A spec of such a name keeps `multiprocessing` from running the script in its own children.
    spec = ModuleSpec(f"{package}.__main__" if package else "__main__", None)
    vars(main).update(caller.script_attributes, __spec__=spec, __getattr__=find_class)
    script.replace_main(main)
    script.depth = caller.script_depth + 1


def _unseal(sealed: Sealed, name: str) -> Any:
    try:
        return unseal(sealed)
    except PICKLING_ERRORS as error:
        raise serialization_error(f"unpickle the {name}", error) from error
