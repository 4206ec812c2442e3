"""Pickling code that the other process cannot import: lambdas, and what the script defines.

cloudpickle sends such functions and classes *by value*, as bytecode. `CodePickler` adjusts that:

- The script's functions share one namespace in a worker, where cloudpickle would give each message
  a new copy of the globals. `script.py` has the rule for updating that namespace.
- A class gets its methods only when it first arrives.
- Bytecode from another version of Python raises a clear error, where it would crash.
- The script's type aliases are sent by value too.
"""

from __future__ import annotations

import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from remoteobj._wire import foreign, script
from remoteobj._wire.cloudpickle_internals import (
    ClassParts,
    FunctionParts,
    global_names,
    is_sent_by_value,
    reduce_code,
    split_class,
    split_function,
)
from remoteobj._wire.foreign import cloudpickle

_LAZY_IMPORT: Any = getattr(types, "LazyImportType", None)  # From Python 3.15 on.
_ALIAS_CLASSES = ("TypeAliasType", "NewType", "ParamSpec", "TypeVarTuple")
_PARAMETER_PREFIXES = {"TypeVarTuple": "*", "ParamSpec": "**"}

# Keeps the script's top-level classes alive once they have been sent. A worker may send back an
# instance after the script has redefined the class.
_sent_script_classes: set[type] = set()
# The classes that travel by value and that have their methods in this process.
_complete_classes: weakref.WeakSet[type] = weakref.WeakSet()


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that treats code as the module's docstring says.

    It raises `script.TooLarge` for a function that uses a global of over `largest_global` bytes.
    """

    def __init__(
        self, output: io.BytesIO, buffers: list[pickle.PickleBuffer], largest_global: int
    ) -> None:
        super().__init__(output, 5, buffer_callback=buffers.append)
        self.modules: set[str] = set()  # The modules that unpickling will import.
        self.has_code = False  # Whether the pickle needs this very version of Python.
        self.fingerprints: script.Fingerprints = {}  # For each of the script's globals seen so far.
        self.unpicklable_globals: list[str] = []  # The likely culprits, if pickling fails.
        self._largest_global = largest_global
        self._namespaces: dict[int, script.Globals] = {}  # By the id of their module's attributes.
        self._singletons: dict[str, script.Singleton] = {}  # These replace the globals so named.

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is CodeType:  # cloudpickle drops the file name, which tracebacks need.
            make, arguments = reduce_code(value)
            return self._with_version_check(_code_in_file, (value.co_filename, make, arguments))
        if cls.__name__ in _ALIAS_CLASSES and _is_script_alias(value):
            return _reduce_alias(value)
        if _LAZY_IMPORT and cls is FunctionType and is_sent_by_value(value):
            _resolve_lazy_imports(value)

        reduction = super().reducer_override(value)
        if cls is ModuleType:
            self.modules.add(value.__name__)
        elif not issubclass(cls, (type, FunctionType)):
            return script.reduce_cached(value)
        elif reduction is NotImplemented:  # The function or class is sent by its name.
            self.modules.add(str(value.__module__))
        elif cls is FunctionType:
            if script.is_script_function(value):
                return self._reduce_script_function(value, split_function(reduction))
        else:
            parts = split_class(reduction)
            if parts is not None:
                return self._reduce_class(value, parts)
        return reduction

    def _reduce_script_function(self, function: FunctionType, parts: FunctionParts) -> Any:
        """Reduce a function of the script, so that its globals are merged into the worker's."""
        attributes = parts.module_attributes
        namespace = self._namespaces.setdefault(id(attributes), script.Globals(attributes))
        used = parts.used_globals | script.global_for(function)
        fingerprints = self._fingerprint(used)
        for name in used.keys() & self._singletons:
            used[name] = self._singletons[name]
        state = (parts.set_state, parts.state, namespace, used, fingerprints)
        return parts.make, parts.arguments_with(namespace), state, None, None, _fill_function

    def _reduce_class(self, cls: type, parts: ClassParts) -> Any:
        """Reduce a class that is sent by value, so that it is filled only once in each process."""
        _complete_classes.add(cls)
        make, arguments = self._with_version_check(parts.make, parts.arguments)
        named = script.global_for(cls)
        if named:
            _sent_script_classes.add(cls)
            if script.depth and not script.has_workers:
                # This can only go to our caller, which has the class and needs only its id.
                return make, arguments
        state = (parts.set_state, parts.state, script.Globals({}), named, self._fingerprint(named))
        return make, arguments, state, None, None, _fill_class_once

    def _with_version_check(self, make: Any, arguments: Any) -> tuple[Any, Any]:
        """Wrap the constructor of code, or of a class that may hold some, in a version check."""
        self.has_code = True
        return _make_if_same_version, (foreign.VERSION, make, arguments)

    def _fingerprint(self, values: dict[str, Any]) -> script.Fingerprints:
        """Return the fingerprints of some of the script's globals. Each is computed only once."""
        for name in values.keys() - self.fingerprints.keys():
            value = values[name]
            try:
                self.fingerprints[name] = script.fingerprint(value, self._largest_global)
            except script.TooLarge:
                raise
            except Exception:
                self.fingerprints[name] = id(value)
                singleton = script.as_singleton(value)
                if singleton:
                    self._singletons[name] = singleton
                else:
                    self.unpicklable_globals.append(name)
        return {name: self.fingerprints[name] for name in values}


# Unpickling functions and classes


def _make_if_same_version(
    version: tuple[int, int], make: Callable[..., Any], arguments: Any
) -> Any:
    if version != foreign.VERSION:
        raise TypeError(foreign.code_mismatch(version, foreign.VERSION))
    return make(*arguments)


def _code_in_file(file: str, make: Callable[..., CodeType], arguments: Any) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    set_state, function_state, namespace, used, fingerprints = state
    set_state(function, function_state)
    kept = script.merge(namespace, used, fingerprints)
    script.use_kept_defaults(function, kept)


def _fill_class_once(cls: type, state: tuple[Any, ...]) -> None:
    """Give a class its methods, unless it has them already.

    cloudpickle refills a known class whenever an instance arrives. That would swap the caller's
    own methods for copies which no longer see the script's globals.
    """
    set_state, class_state, namespace, named, fingerprints = state
    if cls not in _complete_classes:
        set_state(cls, class_state)
        _complete_classes.add(cls)
    script.merge(namespace, named, fingerprints)


# The globals that a function uses


def globals_used_by(function: FunctionType) -> dict[str, Any]:
    """Return the globals that travel with a function that is sent by value."""
    _resolve_lazy_imports(function)
    namespace = function.__globals__
    return {name: namespace[name] for name in global_names(function.__code__) if name in namespace}


def _resolve_lazy_imports(function: FunctionType) -> None:
    """Import what a function uses, as calling it would. A pending import cannot be pickled."""
    if _LAZY_IMPORT is None:
        return
    namespace = function.__globals__
    for name in global_names(function.__code__):
        if type(namespace.get(name)) is _LAZY_IMPORT:
            namespace[name] = namespace[name].resolve()
        _import_lazy_submodules(namespace.get(name), function.__code__.co_names)


def _import_lazy_submodules(package: object, names: Sequence[str]) -> None:
    """Import the pending submodules of a package that are among the `names` in some code.

    After `lazy import a.b`, the submodule is imported only when `a.b` is looked up.
    """
    if type(package) is not ModuleType:
        return
    pending = [f"{each}." for each in list(sys.lazy_modules)]  # type: ignore[attr-defined]
    for name in names:
        prefix = f"{package.__name__}.{name}."
        if any(each.startswith(prefix) for each in pending):
            submodule = getattr(package, name, None)
            _import_lazy_submodules(submodule, [each for each in names if each != name])


# Type aliases. Pickle sends these by name, and the worker's script would not have the name.


def _is_script_alias(alias: Any) -> bool:
    """Given an instance of a class in `_ALIAS_CLASSES`, whether the script has made it."""
    if type(alias).__module__ not in ("typing", "typing_extensions"):
        return False
    # The `P` in `def f[**P]` claims to be from "typing".
    return alias.__module__ in (*script.MAIN_NAMES, "typing")


def _reduce_alias(alias: Any) -> Any:
    cls = type(alias)
    arguments = [alias.__name__]
    options = {}
    if cls.__name__ == "NewType":
        arguments.append(alias.__supertype__)
    elif cls.__name__ == "TypeAliasType":
        if cls.__module__ == "typing":
            return _reduce_type_statement(alias)
        arguments.append(alias.__value__)
        options["type_params"] = alias.__type_params__
    return _make_alias, (alias.__module__, cls, arguments, options)


def _make_alias(module: str, cls: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    # An alias takes its `__module__` from the globals of the code that makes it.
    namespace = {"__name__": module, "cls": cls, "arguments": arguments, "options": options}
    return eval("cls(*arguments, **options)", namespace)


def _reduce_type_statement(alias: Any) -> Any:
    """Reduce the alias that `type Name[T] = value` makes.

    The value may refer to the alias, so the alias must be unpickled first. It is declared with a
    value that is read lazily from a list, and the true value is then put in that list.
    """
    try:
        value = alias.__value__
    except NameError:  # The value names something that is imported only for type checkers.
        value = Any
    parameters = []
    for parameter in alias.__type_params__:
        prefix = _PARAMETER_PREFIXES.get(type(parameter).__name__, "")
        parameters.append(prefix + parameter.__name__)
    left_side = alias.__name__
    if parameters:
        left_side += f"[{', '.join(parameters)}]"
    cell: list[Any] = []
    arguments = (alias.__module__, alias.__name__, left_side, cell)
    return _declare_alias, arguments, (cell, value), None, None, _fill_alias


def _declare_alias(module: str, name: str, left_side: str, cell: list[Any]) -> Any:
    namespace = {"__name__": module, "_cell": cell}
    exec(f"type {left_side} = _cell[0]", namespace)
    return namespace[name]


def _fill_alias(alias: Any, state: tuple[list[Any], Any]) -> None:
    cell, value = state
    cell.append(value)
