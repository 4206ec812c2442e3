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
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from remoteobj._inherit.imports import is_users
from remoteobj._inherit.patching import Patcher, working_folder
from remoteobj._inherit.plain_values import ATOMS, Describer, Node
from remoteobj._system.modules import file_of, frames, imported

log = logging.getLogger("remoteobj")


class ModuleValues(NamedTuple):
    """What one process had in its modules."""

    names: frozenset[str]
    pickled_nodes: bytes  # A dict with a node for each of those names.
    folder: str  # Its working folder.
    is_foreign: bool  # Whether its workers are in another Python environment.
    variables: list[str]  # The environment variables that its workers have other values of.


_receivers: list[_Receiver] = []


def describe(names: Collection[str], is_foreign: bool, variables: list[str]) -> list[ModuleValues]:
    """Those of this process, and those of its own callers for modules that it has not imported."""
    describer = Describer(names)
    nodes = {name: describer.definition(sys.modules.get(name), name) for name in names}
    for frame in frames():
        name = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and name in nodes:
            nodes[name].is_complete = False  # The names that it lacks so far were not deleted.
    pickled = pickle.dumps(nodes, 5)
    found = [ModuleValues(frozenset(nodes), pickled, working_folder(), is_foreign, variables)]
    for receiver in _receivers:
        if waiting := frozenset(receiver.waiting.difference(names)):
            found.append(receiver.values._replace(names=waiting))
    return found


def adopt(all_values: list[ModuleValues], reports: bool) -> None:
    """Patch the modules that are imported now, and each of the others when it is imported."""
    _receivers[:] = [_Receiver(values, reports) for values in all_values if values.names]
    for receiver in _receivers:
        sys.meta_path.insert(0, receiver)
    for receiver in _receivers:
        receiver.patch_imported()


def can_be_imported_early(name: str) -> bool:
    """Whether a module may be imported before there are values to patch it with.

    One of the user's that the caller has not imported may not: nothing would correct what it takes
    from the others by `from config import X`.
    """
    if name in sys.modules:
        return True
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except (ImportError, ValueError):
        return True
    if spec is None:
        return True
    folders = spec.submodule_search_locations or ()
    return not any(map(is_users, [spec.origin or "", *(f"{each}/x.py" for each in folders)]))


class _Receiver:
    """An import hook that patches modules with one process's values."""

    def __init__(self, values: ModuleValues, reports: bool) -> None:
        self.values = values
        self.waiting = set(values.names)
        self._nodes: dict[str, Node] = {}
        self._patcher = Patcher(values.names, values.folder, reports)
        self._reports = reports
        self._patched: list[ModuleType] = []
        self._is_busy = False  # An outer import, or the patching itself, is under way.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target)
            if spec is None:
                continue
            if spec.loader and is_users(spec.origin or ""):
                spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)
            return spec  # type: ignore[no-any-return]
        return None

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        if self._is_busy:
            execute(module)
        else:
            self.patch_imported(after=partial(execute, module))

    def patch_imported(self, after: Callable[[], None] | None = None) -> None:
        self._is_busy = True
        try:
            with self._patcher.without_added_items(), _keeping_atoms(self._patched):
                if after:
                    after()
                names = self._load_imported()
            for name in names:
                self._patch(name, sys.modules[name])
        finally:
            self._is_busy = False

    def _patch(self, name: str, module: ModuleType) -> None:
        spared = _optional_imports(module) if self.values.is_foreign else set()
        replaced = self._patcher.replaced
        replaced.clear()
        self._patcher.patch_attributes(module, self._nodes[name], name, spared)
        self._patched.append(module)
        if not (self._reports and replaced):
            return
        source = _source(module).decode(errors="replace").replace("'", '"')
        for variable in self.values.variables:
            if re.search(rf'(environ\[|environ\.get\(|getenv\()"{re.escape(variable)}"', source):
                log.warning(
                    "%s reads %s, which you set for the workers, but they have your process's "
                    "value of %s. Read the variable in the factory or the env instead.",
                    *(name, variable, ", ".join(replaced[:5])),
                )

    def _load_imported(self) -> list[str]:
        """Return the modules to patch. Unpickling their values may import further ones."""
        names: list[str] = []
        while ready := sorted(filter(_is_imported, self.waiting)):
            self._nodes = self._nodes or pickle.loads(self.values.pickled_nodes)
            self.waiting.difference_update(ready)
            for name in ready:
                self._patcher.load(self._nodes[name])
            names += ready
        return names


@contextmanager
def _keeping_atoms(modules: list[ModuleType]) -> Iterator[None]:
    """The caller's values already show what a late import assigns, and what came after that."""
    before = [(vars(module), vars(module).copy()) for module in modules]
    yield
    for namespace, values in before:
        for name, value in values.items():
            if type(value) in ATOMS and type(namespace.get(name)) in ATOMS:
                namespace[name] = value


def _optional_imports(module: ModuleType) -> set[str]:
    """The names that are bound in a `try` with an import. They depend on what is installed."""
    import ast  # Here, because most workers start without it.

    names = set()
    for statement in ast.parse(_source(module)).body:
        nodes = list(ast.walk(statement)) if isinstance(statement, ast.Try) else []
        if not any(isinstance(node, ast.alias) for node in nodes):
            continue
        for node in nodes:
            if isinstance(node, ast.alias):
                names.add(node.asname or node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
    return names


def _source(module: ModuleType) -> bytes:
    with suppress(OSError):
        return Path(file_of(module)).read_bytes()
    return b""


def _is_imported(name: str) -> bool:
    return is_users(file_of(imported(name)))
