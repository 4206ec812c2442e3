"""Giving workers the envs that the caller has registered, so that a factory need only name an id.

The caller pickles each spec in the registries of Gymnasium, Gym and TextWorld. A worker writes the
specs into its own registry when it imports that library, and never imports a library just for this.
"""

import copy
import logging
import re
import sys
import warnings
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from remoteobj._inherit.imports import is_installed
from remoteobj._system.modules import after_import, frames, imported
from remoteobj._wire import foreign, script
from remoteobj._wire.serialize import PICKLING_ERRORS, Sealed, dumps, seal, unseal

log = logging.getLogger("remoteobj")

Registries = dict[str, dict[str, Sealed]]  # The specs by library, and then by env id.

# For each library, the modules that offer its `register`. The last one also has its registry.
_LIBRARIES = {
    "gymnasium": ("gymnasium", "gymnasium.envs", "gymnasium.envs.registration"),
    "gym": ("gym", "gym.envs", "gym.envs.registration"),
    "textworld.gym": ("textworld.gym",),
}


def _registry(library: str) -> dict[str, Any]:
    """Return a library's own dict of specs, or an empty dict if the library is not imported."""
    module = imported(_LIBRARIES[library][-1])
    registry = getattr(module, "registry", {})
    if isinstance(registry, dict):
        return registry
    return getattr(registry, "env_specs", {})  # Old versions of Gym wrap the dict in an object.


# In the caller


def read_registries(only_users: bool) -> Registries:
    """Pickle the registered specs.

    `only_users` leaves out the envs of installed packages. It is for workers in another Python
    environment, whose own versions of those packages register their own ids.
    """
    registries: Registries = {}
    for library in _LIBRARIES:
        for env_id, spec in list(_registry(library).items()):
            if only_users and _is_from_installed_package(spec):
                continue
            with suppress(*PICKLING_ERRORS):  # One env that cannot travel must not stop the rest.
                sealed = seal(dumps(_with_sendable_entry_point(spec)))
                registries.setdefault(library, {})[env_id] = sealed
    return registries


def _is_from_installed_package(spec: Any) -> bool:
    entry = getattr(spec, "entry_point", None)
    name = entry if isinstance(entry, str) else str(getattr(entry, "__module__", ""))
    package = re.split("[.:]", name)[0]
    return package not in script.MAIN_NAMES and is_installed(package)


def _with_sendable_entry_point(spec: Any) -> Any:
    """Return the spec, or a copy of it whose entry point suits a worker better.

    A class that can be imported is replaced by its name, so that a worker imports only the envs
    that it makes. A name in the script is replaced by its object, since that cannot be imported.
    """
    entry: Any = getattr(spec, "entry_point", None)
    if isinstance(entry, str):
        module, _, name = entry.partition(":")
        if module not in script.MAIN_NAMES:
            return spec
        sendable = script.namespace()[name]
    elif isinstance(entry, type) and entry.__module__ not in script.MAIN_NAMES:
        module = entry.__module__
        name = entry.__name__
        if getattr(sys.modules.get(module), name, None) is not entry:
            return spec
        sendable = f"{module}:{name}"
    else:
        return spec
    spec = copy.copy(spec)
    spec.entry_point = sendable
    return spec


# In the worker


def write_registries(registries: Registries) -> None:
    """Register the caller's specs with each library now, or else when the library is imported."""
    for library, specs in registries.items():
        after_import(library, partial(_write_registry, library, specs))


def _write_registry(library: str, specs: dict[str, Sealed], module: Any) -> None:
    for env_id, spec in specs.items():
        _write_spec(library, env_id, spec)
    register = getattr(module, "register", None)
    if register is None:
        return

    # Making an env imports its package, which registers the id again. That would undo the caller's
    # changes to the spec, so the caller's spec is written once more.
    @wraps(register)
    def register_as_the_caller_has(id: str, *args: Any, **kwargs: Any) -> Any:
        result = register(id, *args, **kwargs)
        if id in specs and is_importing():
            _write_spec(library, id, specs[id])
        return result

    warnings.filterwarnings("ignore", ".*Overriding environment")
    for name in _LIBRARIES[library]:
        vars(sys.modules[name])["register"] = register_as_the_caller_has


def _write_spec(library: str, env_id: str, spec: Sealed) -> None:
    try:
        _registry(library)[env_id] = unseal(spec)
    except PICKLING_ERRORS as error:
        level = logging.WARNING if foreign.is_worker else logging.INFO
        log.log(level, "the env id %r could not be registered in a worker: %s", env_id, error)


def is_importing() -> bool:
    """Whether this thread is inside an import, judging by a private function of `importlib`."""
    return any(frame.f_code.co_name == "_find_and_load" for frame in frames())
