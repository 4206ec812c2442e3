"""Making a worker's objects equal to the caller's `Node`s. `module_values.py` has the whole story.

An object that the worker's import made is changed in place, and only where it differs, because
closures, defaults and libraries may refer to it too.
"""

from __future__ import annotations

import copy
import logging
import os
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from remoteobj._inherit import plain_values
from remoteobj._inherit.plain_values import (
    ATOMS,
    Describer,
    Kind,
    Node,
    attributes_of,
    container_class,
    items_of,
    keys_of,
    name_of,
)
from remoteobj._wire.arrays import is_array, is_shared_memory
from remoteobj._wire.serialize import PICKLING_ERRORS, Sealed, unseal

log = logging.getLogger("remoteobj")

_MISSING: Any = object()
_ADVICE = "Pass it to the factory, or set it in the backend's initializer"


class Patcher:
    """If it `reports`, it logs each value that the worker is seen to lack."""

    def __init__(self, modules: Collection[str], callers_folder: str, reports: bool) -> None:
        self.replaced: list[str] = []  # The paths of the single values that it has replaced.
        self._kind_of = Describer(modules).kind_of
        self._folder = working_folder()
        self._callers_folder = callers_folder
        self._reports = reports
        self._loaded: dict[int, Any] = {}  # By the id of the pickle.
        self._errors: dict[int, BaseException] = {}
        self._visited: set[Node] = set()
        self._objects: dict[Node, Any] = {}
        self._claimed: set[int] = set()  # The ids of those objects.
        # Each container that has gained items, with the keys and items that imports gave it.
        self._grown: list[tuple[Any, list[Any], list[Any]]] = []

    def load(self, node: Any) -> None:
        """Unpickle all that a node needs, which may import modules."""
        if type(node) is not Node or node in self._visited:
            return
        self._visited.add(node)
        if node.is_complete:
            self._unpickle(node.pickled)
        for part in *node.keys, *node.items, *node.attributes.values():
            self.load(part)

    def _unpickle(self, pickled: Sealed | None) -> None:
        if pickled is None or id(pickled) in self._loaded:
            return
        try:
            self._loaded[id(pickled)] = unseal(pickled)
        except PICKLING_ERRORS as error:
            self._errors[id(pickled)] = error

    def _loaded_for(self, node: Node) -> Any:
        if id(node.pickled) in self._errors:
            raise self._errors[id(node.pickled)]
        return self._loaded[id(node.pickled)]

    @contextmanager
    def without_added_items(self) -> Iterator[None]:
        """For an import that the caller has made too, which must not register anything twice."""
        grown = self._grown
        present = [(keys_of(each), items_of(each)) for each, _, _ in grown]
        for container, keys, items in grown:
            _refill(container, keys, items)
        try:
            yield
        finally:
            self._grown = [(each, keys_of(each), items_of(each)) for each, _, _ in grown]
            for (container, old_keys, _), (keys, items) in zip(grown, present):
                known = {*old_keys, *keys}
                for key, item in zip(keys_of(container), items_of(container)):
                    if key not in known:
                        keys.append(key)
                        items.append(item)
                _refill(container, keys, items)

    def patch_attributes(
        self, target: Any, node: Node, path: str, spared: Collection[str] = ()
    ) -> None:
        own = attributes_of(target)
        for name, part in node.attributes.items():
            if name in spared:
                continue
            old = own.get(name, _MISSING)
            new = self._value(part, old, f"{path}.{name}")
            if new is not old:
                _set_attribute(target, name, new)
        if node.kind is Kind.DEFINITION and not node.is_complete:
            return
        for name in own.keys() - node.attributes.keys() - set(spared):
            is_plain = self._kind_of(own[name]) is not Kind.OTHER
            if is_plain and not callable(own[name]) and not is_shared_memory(own[name]):
                _set_attribute(target, name, _MISSING)

    def _is_same_place(self, own: Any, new: Any) -> bool:
        """Whether two paths differ only because the worker has a working folder of its own."""
        if type(own) is not type(new) or not isinstance(own, (str, PurePath)) or not self._folder:
            return False
        return str(own).replace(self._folder, self._callers_folder) == str(new)

    def _value(self, part: Any, own: Any, path: str) -> Any:
        """What belongs in the place that holds `own`. Either may be `_MISSING`."""
        if issubclass(type(own), ModuleType):  # The caller may lack an optional package.
            return own
        if type(part) is not Node:
            if (type(own) is type(part) and own == part) or self._is_same_place(own, part):
                return own
            if own is not _MISSING:
                self.replaced.append(path)
            return part
        if part in self._objects:
            return self._objects[part]
        try:
            return self._value_of_node(part, own, path)
        except PICKLING_ERRORS as error:
            self._report(path, f"it could not be rebuilt there ({type(error).__name__}: {error})")
            return own

    def _value_of_node(self, node: Node, own: Any, path: str) -> Any:
        if node.kind is Kind.DEFINITION:
            if issubclass(type(own), (type, FunctionType)):
                self.patch_attributes(own, node, path)
            return own
        if node.kind is Kind.LARGE:
            if self._reports and plain_values.checksum(own) != node.checksum:
                limits = f"{plain_values.MOST_ITEMS:,} items or {plain_values.MOST_BYTES >> 20} MiB"
                self._report(path, f"it is over the limit of {limits}")
            return own
        if node.kind is Kind.WHOLE:
            return self._claim(node, self._whole(self._loaded_for(node), own, path))

        is_alike = (
            name_of(type(own)) == node.class_name and plain_values.maxlen_of(own) == node.maxlen
        )
        if is_alike and not node.is_complete and not issubclass(type(own), dict):
            # Items that are not plain can be matched with the worker's only by their positions.
            is_ordered = container_class(own) not in (set, frozenset)
            is_alike = is_ordered and len(items_of(own)) == len(node.items)
        if node.kind is Kind.OTHER or not (is_alike or node.is_complete):
            is_private = path.rpartition(".")[2].startswith("_")
            has_setting = type(own) in ATOMS or node.kind is not Kind.OTHER
            if has_setting and not is_private:
                self._report(path, "it is, or holds, something that is not a plain value")
            return own
        if node.kind is Kind.TUPLE:
            return self._claim(node, self._tuple(node, own if is_alike else _MISSING, path))

        if not is_alike or own is _MISSING:  # `_MISSING` is alike to any plain `object()`.
            target = _blank(self._loaded_for(node))
            if node.maxlen is not None:
                deque.__init__(target, (), node.maxlen)
        elif id(own) in self._claimed:  # The caller has two objects where the import made one.
            target = copy.copy(own)
        else:
            target = own
        self._claim(node, target)
        self._patch_items(target, node, path)
        self.patch_attributes(target, node, path)
        return target

    def _claim(self, node: Node, value: Any) -> Any:
        self._objects[node] = value
        self._claimed.add(id(value))
        return value

    def _whole(self, new: Any, own: Any, path: str) -> Any:
        if type(own) is not type(new) or id(own) in self._claimed:
            return new
        if is_array(new):
            fits = own.shape == new.shape and own.dtype == new.dtype
            if fits and own.tobytes() == new.tobytes():
                return own
            if fits and own.flags.writeable and own.flags.owndata:
                own[...] = new
                return own
            return new
        if plain_values.is_tensor(new):
            fits = (own.shape, own.dtype, own.device) == (new.shape, new.dtype, new.device)
            if not fits or is_shared_memory(own) or not own.is_contiguous():
                return new
            own.detach().copy_(new.detach())
            return own
        if (repr(own) == repr(new) and own == new) or self._is_same_place(own, new):
            return own
        self.replaced.append(path)
        return new

    def _tuple(self, node: Node, own: Any, path: str) -> Any:
        old = items_of(own)
        items = self._items(node, own, path)
        if own is _MISSING:
            cls = self._loaded_for(node)
        elif _are_same(old, items):
            return own
        else:
            cls = type(own)
        return cls._make(items) if hasattr(cls, "_make") else cls(items)

    def _items(self, node: Node, own: Any, path: str) -> list[Any]:
        old = [] if container_class(own) in (set, frozenset) else items_of(own)
        old += [_MISSING] * (len(node.items) - len(old))
        return self._matched(node.items, old, range(len(old)), path, must_have_all=True)

    def _matched(
        self, parts: list[Any], old: list[Any], keys: Any, path: str, must_have_all: bool
    ) -> list[Any]:
        values = []
        for part, own, key in zip(parts, old, keys):
            place = f"{path}[{key!r}]" if type(part) is Node else path
            value = self._value(part, own, place)
            if value is _MISSING and must_have_all:
                raise LookupError(f"{place} is missing")
            values.append(value)
        return values

    def _patch_items(self, target: Any, node: Node, path: str) -> None:
        old_keys = keys_of(target)
        old_items = items_of(target)
        keys: list[Any] = []
        if issubclass(type(target), dict):
            own = dict(zip(old_keys, old_items))
            nothing = [_MISSING] * len(node.keys)
            keys = self._matched(node.keys, nothing, range(len(nothing)), path, must_have_all=True)
            old = [own.get(key, _MISSING) for key in keys]
            items = self._matched(node.items, old, keys, path, must_have_all=False)
            keys = [key for key, item in zip(keys, items) if item is not _MISSING]
            items = [item for item in items if item is not _MISSING]
        else:
            items = self._items(node, target, path)
        if keys == old_keys and _are_same(items, old_items):
            return
        _refill(target, keys, items)
        if len(items) > len(old_items):
            self._grown.append((target, old_keys, old_items))

    def _report(self, path: str, reason: str) -> None:
        if self._reports:
            log.warning(
                "workers do not have your value of %s, because %s. %s.", path, reason, _ADVICE
            )


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def working_folder() -> str:
    """Empty if it has been removed."""
    with suppress(OSError):
        return os.getcwd()
    return ""


def _blank(cls: Any) -> Any:
    """An empty object, made without running the code of its class."""
    is_built_in = (base for base in cls.__mro__ if not isinstance(base.__new__, FunctionType))
    return next(is_built_in).__new__(cls)


def _refill(container: Any, keys: list[Any], items: list[Any]) -> None:
    cls = container_class(container)
    cls.clear(container)
    if issubclass(cls, dict):
        for key, item in zip(keys, items):
            cls.__setitem__(container, key, item)
    elif cls is set:
        cls.update(container, items)
    else:
        cls.extend(container, items)


def _set_attribute(target: Any, name: str, value: Any) -> None:
    """Past the hooks of a frozen or validating class. `_MISSING` deletes the attribute."""
    base: Any = type if issubclass(type(target), type) else object
    if value is _MISSING:
        with suppress(AttributeError):
            base.__delattr__(target, name)
    elif base is object and not _has_slot(target, name):
        object.__getattribute__(target, "__dict__")[name] = value
    else:
        base.__setattr__(target, name, value)


def _has_slot(target: object, name: str) -> bool:
    descriptor = next((vars(cls)[name] for cls in type(target).__mro__ if name in vars(cls)), None)
    return type(descriptor).__name__ in ("member_descriptor", "getset_descriptor")
