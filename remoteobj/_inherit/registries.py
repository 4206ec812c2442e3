"""The envs that the caller has registered, so that a factory need only name an id."""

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

Registries = dict[str, dict[str, Sealed]]  # By library, then by env id.

# For each library, the modules that offer its `register`. The last also has its registry.
_LIBRARIES = {
    "gymnasium": ("gymnasium", "gymnasium.envs", "gymnasium.envs.registration"),
    "gym": ("gym", "gym.envs", "gym.envs.registration"),
    "textworld.gym": ("textworld.gym",),
}


def read_registries(only_users: bool) -> Registries:
    registries: Registries = {}
    for library in _LIBRARIES:
        for env_id, spec in list(_registry(library).items()):
            if only_users and _is_a_packages(spec):
                continue
            with suppress(*PICKLING_ERRORS):  # One env that cannot travel must not stop the rest.
                registries.setdefault(library, {})[env_id] = seal(dumps(_portable(spec)))
    return registries


def write_registries(registries: Registries) -> None:
    for library, specs in registries.items():
        after_import(library, partial(_write, library, specs))


def _registry(library: str) -> dict[str, Any]:
    registry = getattr(imported(_LIBRARIES[library][-1]), "registry", {})
    return registry if isinstance(registry, dict) else getattr(registry, "env_specs", {})


def _is_a_packages(spec: Any) -> bool:
    """Whether its code is an installed package's, which another environment has its own ids for."""
    entry = getattr(spec, "entry_point", None)
    name = entry if isinstance(entry, str) else str(getattr(entry, "__module__", ""))
    package = re.split("[.:]", name)[0]
    return package not in script.MAIN_NAMES and is_installed(package)


def _portable(spec: Any) -> Any:
    """Name an entry point that can be imported, so that a worker imports only what it makes.

    One that is named in the script cannot be, so it goes along instead.
    """
    entry: Any = getattr(spec, "entry_point", None)
    if isinstance(entry, str) and entry.partition(":")[0] in script.MAIN_NAMES:
        new = script.namespace()[entry.partition(":")[2]]
    elif isinstance(entry, type) and entry.__module__ not in script.MAIN_NAMES:
        module, name = entry.__module__, entry.__name__
        if getattr(sys.modules.get(module), name, None) is not entry:
            return spec
        new = f"{module}:{name}"
    else:
        return spec
    spec = copy.copy(spec)
    spec.entry_point = new
    return spec


def _write(library: str, specs: dict[str, Sealed], module: Any) -> None:
    def write_one(env_id: str) -> None:
        try:
            _registry(library)[env_id] = unseal(specs[env_id])
        except PICKLING_ERRORS as error:
            level = logging.WARNING if foreign.is_worker else logging.INFO
            log.log(level, "the env id %r could not be registered in a worker: %s", env_id, error)

    for env_id in specs:
        write_one(env_id)
    if (register := getattr(module, "register", None)) is None:
        return

    # Making an env imports its package, which would undo the caller's changes to its spec.
    @wraps(register)
    def register_as_the_caller_has(id: str, *args: Any, **kwargs: Any) -> Any:
        result = register(id, *args, **kwargs)
        if id in specs and any(f.f_code.co_name == "_find_and_load" for f in frames()):
            write_one(id)
        return result

    warnings.filterwarnings("ignore", ".*Overriding environment")
    for name in _LIBRARIES[library]:
        vars(sys.modules[name])["register"] = register_as_the_caller_has
