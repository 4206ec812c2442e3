"""Giving workers the plain values that the user's own modules have in the caller.

A worker imports those modules anew, so it would miss `config.REWARD = 5`. Nobody can tell which
values the script has changed, because it may have done so before it imported us. So the rule is
that of a fork: every plain value is the caller's, as it was when the group of workers was made.

The caller describes its modules (`plain_values.py`). A worker imports only those that it needs, and
patches each (`patching.py`). It does so when the outermost import of such a module ends, because
until then modules may still be registering things with each other.
"""

from __future__ import annotations

import importlib.util
import logging
import pickle
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from remoteobj._inherit.imports import is_users
from remoteobj._inherit.patching import Patcher, working_folder
from remoteobj._inherit.plain_values import SCALARS, Describer, Node
from remoteobj._system.modules import file_of, frames, imported

log = logging.getLogger("remoteobj")

_MOST_NAMES_IN_WARNING = 5


class ModuleValues(NamedTuple):
    """What one process had in the user's modules."""

    names: frozenset[str]  # The names of the modules.
    pickled_nodes: bytes  # A dict with a `Node` for each name. It is unpickled only if needed.
    folder: str  # The working folder of that process.
    is_foreign: bool  # Whether its workers are in another Python environment.
    variables: list[str]  # The environment variables for which its workers have other values.


_hooks: list[_PatchingHook] = []  # In a worker, one for each `ModuleValues` that it was given.


# In the caller


def describe(names: Collection[str], is_foreign: bool, variables: list[str]) -> list[ModuleValues]:
    """Describe the values in the named modules.

    If this process is itself a worker, it also passes on its callers' values for the modules that
    it has not imported. So the result is a list.
    """
    describer = Describer(names)
    nodes = {name: describer.describe_definition(sys.modules.get(name), name) for name in names}
    for frame in frames():
        name = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and name in nodes:
            # The module is still being imported, so the names that it lacks were not deleted.
            nodes[name].is_complete = False
    pickled = pickle.dumps(nodes, 5)
    found = [ModuleValues(frozenset(nodes), pickled, working_folder(), is_foreign, variables)]
    for hook in _hooks:
        not_imported = frozenset(hook.unpatched.difference(names))
        if not_imported:
            found.append(hook.values._replace(names=not_imported))
    return found


def can_be_imported_early(name: str) -> bool:
    """Whether a module may be imported for a group of workers, before it can be patched.

    A module of the user's that the caller has not imported may not. The caller has no values for
    it, so nothing would correct what it takes from other modules by `from config import X`.
    """
    if name in sys.modules:
        return True
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except (ImportError, ValueError):
        return True
    if spec is None:
        return True
    files = [spec.origin or ""]
    # A namespace package has no file, so ask about a file that could be in each of its folders.
    files += [f"{folder}/x.py" for folder in spec.submodule_search_locations or ()]
    return not any(is_users(file) for file in files)


# In the worker


def adopt(all_values: list[ModuleValues], reports: bool) -> None:
    """Patch the modules that are imported now, and each of the others when it is imported.

    With `reports`, log a warning for each value that the worker cannot be given.
    """
    _hooks[:] = [_PatchingHook(values, reports) for values in all_values if values.names]
    for hook in _hooks:
        sys.meta_path.insert(0, hook)
    for hook in _hooks:
        hook.patch_imported()


class _PatchingHook:
    """An import hook that patches modules with the values of one process."""

    def __init__(self, values: ModuleValues, reports: bool) -> None:
        self.values = values
        self.unpatched = set(values.names)
        self._reports = reports
        self._nodes: dict[str, Node] = {}  # Empty until the first module needs patching.
        self._patcher = Patcher(values.names, values.folder, reports)
        self._patched: list[ModuleType] = []
        self._is_busy = False  # Whether an outer import, or the patching itself, is under way.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Let the other finders find a module, and make its loader patch it afterwards."""
        if name not in self.unpatched:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            spec: Any = finder.find_spec(name, path, target)
            if spec is None:
                continue
            if spec.loader and is_users(spec.origin or ""):
                spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)
            return spec  # type: ignore[no-any-return]
        return None

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        if self._is_busy:  # The outermost import will patch this module too.
            execute(module)
        else:
            self.patch_imported(run_import=partial(execute, module))

    def patch_imported(self, run_import: Callable[[], None] | None = None) -> None:
        """Call `run_import` if it is given, and then patch all the newly imported modules."""
        self._is_busy = True
        try:
            with self._patcher.without_added_items(), _keeping_scalars(self._patched):
                if run_import:
                    run_import()
                names = self._load_imported()
            for name in names:
                self._patch(name, sys.modules[name])
        finally:
            self._is_busy = False

    def _load_imported(self) -> list[str]:
        """Unpickle the values for the newly imported modules, and return those modules' names."""
        names: list[str] = []
        while True:  # Unpickling may import further modules.
            ready = sorted(name for name in self.unpatched if _is_imported(name))
            if not ready:
                return names
            if not self._nodes:
                self._nodes = pickle.loads(self.values.pickled_nodes)
            self.unpatched.difference_update(ready)
            for name in ready:
                self._patcher.load(self._nodes[name])
            names += ready

    def _patch(self, name: str, module: ModuleType) -> None:
        skipped = _optional_imports(module) if self.values.is_foreign else set()
        self._patcher.replaced.clear()
        self._patcher.patch_attributes(module, self._nodes[name], name, skipped)
        self._patched.append(module)
        if self._reports and self._patcher.replaced:
            self._warn_about_variables(name, module)

    def _warn_about_variables(self, name: str, module: ModuleType) -> None:
        """Warn if patching may have undone what a module read from the workers' own variables."""
        source = _source(module).decode(errors="replace").replace("'", '"')
        replaced = ", ".join(self._patcher.replaced[:_MOST_NAMES_IN_WARNING])
        for variable in self.values.variables:
            if re.search(rf'(environ\[|environ\.get\(|getenv\()"{re.escape(variable)}"', source):
                log.warning(
                    "%s reads %s, which you set for the workers, but they have your process's "
                    "value of %s. Read the variable in the factory or the env instead.",
                    name,
                    variable,
                    replaced,
                )


@contextmanager
def _keeping_scalars(modules: list[ModuleType]) -> Iterator[None]:
    """Undo what an import assigns to the scalars of modules that are already patched.

    The caller has made the same import. Its values show that assignment, and any that came later.
    """
    before = [(vars(module), vars(module).copy()) for module in modules]
    yield
    for namespace, values in before:
        for name, value in values.items():
            if type(value) in SCALARS and type(namespace.get(name)) in SCALARS:
                namespace[name] = value


def _optional_imports(module: ModuleType) -> set[str]:
    """Return the names that a module binds in a `try` statement that has an import.

    Such names, like `HAS_TORCH`, depend on what is installed, so a foreign worker keeps its own.
    """
    import ast  # Here, because most workers start without it.

    names = set()
    for statement in ast.parse(_source(module)).body:
        if not isinstance(statement, ast.Try):
            continue
        nodes = list(ast.walk(statement))
        if not any(isinstance(node, ast.alias) for node in nodes):
            continue
        for node in nodes:
            if isinstance(node, ast.alias):
                names.add(node.asname or node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
    return names


def _source(module: ModuleType) -> bytes:
    try:
        return Path(file_of(module)).read_bytes()
    except OSError:
        return b""


def _is_imported(name: str) -> bool:
    """Whether a module is imported, and is the user's own in this process too."""
    return is_users(file_of(imported(name)))
