"""Making a worker's objects equal to the caller's descriptions. `module_values.py` says why.

An object that the worker's import made is changed in place, and only where it differs, because
closures, defaults and libraries may refer to it too. Where the caller's value is not plain or is
over the limit, the worker keeps its own.

Throughout, `own` is the value that the worker has in some place, and `path` names that place for
warnings, as in "config.SIZES['small']". `plain_values.py` defines descriptions and nodes.
"""

from __future__ import annotations

import copy
import logging
import os
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from remoteobj._inherit.contents import (
    attributes_of,
    delete_attribute,
    is_set,
    items_of,
    keys_of,
    make_blank,
    maxlen_of,
    name_of,
    refill,
    set_attribute,
)
from remoteobj._inherit.plain_values import (
    MOST_BYTES,
    MOST_ITEMS,
    SCALARS,
    Describer,
    Kind,
    Node,
    checksum,
    is_tensor,
)
from remoteobj._wire.arrays import is_array, is_shared_memory
from remoteobj._wire.serialize import PICKLING_ERRORS, Sealed, unseal

log = logging.getLogger("remoteobj")

_MISSING: Any = object()  # The value of a place that is empty.


class _Contents(NamedTuple):
    """What a container held at some moment."""

    container: Any
    keys: list[Any]
    items: list[Any]


def _contents_of(container: Any) -> _Contents:
    return _Contents(container, keys_of(container), items_of(container))


class Patcher:
    """Patches a worker's modules with the descriptions from one caller.

    Args:
        modules: The names of the user's modules.
        callers_folder: The caller's working folder.
        reports: Whether to log a warning for each value that the worker is seen to lack.
    """

    def __init__(self, modules: Collection[str], callers_folder: str, reports: bool) -> None:
        self.replaced: list[str] = []  # The paths of the single values that have been replaced.
        self._kind_of = Describer(modules).kind_of
        self._folder = working_folder()
        self._callers_folder = callers_folder
        self._reports = reports

        self._loaded_nodes: set[Node] = set()
        # The outcome of unpickling each `Node.pickled`, by the id of that pickle.
        self._unpickled: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}

        # The object that stands for each node here. What is one object in the caller is one object
        # here, and an object that is *claimed* for one node cannot stand for another.
        self._objects: dict[Node, Any] = {}
        self._claimed_ids: set[int] = set()
        # For each container to which patching has added items, what the imports alone put in it.
        self._grown: list[_Contents] = []

    # Before patching

    def load(self, description: Any) -> None:
        """Unpickle all that a description needs. This may import modules, and patching must not."""
        if type(description) is not Node or description in self._loaded_nodes:
            return
        self._loaded_nodes.add(description)
        if description.is_complete:
            self._unpickle(description.pickled)
        for child in (*description.keys, *description.items, *description.attributes.values()):
            self.load(child)

    def _unpickle(self, pickled: Sealed | None) -> None:
        if pickled is None or id(pickled) in self._unpickled:
            return
        try:
            self._unpickled[id(pickled)] = unseal(pickled)
        except PICKLING_ERRORS as error:
            self._errors[id(pickled)] = error

    def _unpickled_for(self, node: Node) -> Any:
        """Return the value or class in `node.pickled`, or raise the error that `load` met."""
        if id(node.pickled) in self._errors:
            raise self._errors[id(node.pickled)]
        return self._unpickled[id(node.pickled)]

    @contextmanager
    def without_added_items(self) -> Iterator[None]:
        """Take the caller's extra items out of the patched containers during an import.

        The caller has made the same import, so a registry already holds what the import is about
        to add. It would be added twice, or be refused as a duplicate.
        """
        before_import = self._grown
        patched = [_contents_of(each.container) for each in before_import]
        for each in before_import:
            refill(each.container, each.keys, each.items)
        try:
            yield
        finally:
            self._grown = [_contents_of(each.container) for each in before_import]
            for before, wanted in zip(before_import, patched):
                _restore_keeping_new_keys(wanted, before.keys)

    # Patching

    def patch_attributes(
        self, target: Any, node: Node, path: str, skipped: Collection[str] = ()
    ) -> None:
        """Give `target` the attributes that `node` describes, except for the `skipped` names."""
        own_attributes = attributes_of(target)
        for name, description in node.attributes.items():
            if name in skipped:
                continue
            own = own_attributes.get(name, _MISSING)
            new = self._patched(description, own, f"{path}.{name}")
            if new is not own:
                set_attribute(target, name, new)

        if node.kind is Kind.DEFINITION and not node.is_complete:
            return  # The caller was still importing the module, so it has deleted nothing.
        for name in own_attributes.keys() - node.attributes.keys() - set(skipped):
            own = own_attributes[name]
            is_plain = self._kind_of(own) is not Kind.OTHER
            if is_plain and not callable(own) and not is_shared_memory(own):
                delete_attribute(target, name)

    def _patched(self, description: Any, own: Any, path: str) -> Any:
        """Return what belongs in the place that holds `own`. Both may be `_MISSING`."""
        if issubclass(type(own), ModuleType):  # The caller may lack an optional package.
            return own
        if type(description) is not Node:
            return self._patched_scalar(description, own, path)
        if description in self._objects:
            return self._objects[description]
        try:
            return self._patched_node(description, own, path)
        except PICKLING_ERRORS as error:
            self._report(path, f"it could not be rebuilt there ({type(error).__name__}: {error})")
            return own

    def _patched_scalar(self, new: Any, own: Any, path: str) -> Any:
        if (type(own) is type(new) and own == new) or self._is_same_file(own, new):
            return own
        if own is not _MISSING:
            self.replaced.append(path)
        return new

    def _patched_node(self, node: Node, own: Any, path: str) -> Any:
        if node.kind is Kind.DEFINITION:
            if issubclass(type(own), (type, FunctionType)):
                self.patch_attributes(own, node, path)
            return own
        if node.kind is Kind.LARGE:
            if self._reports and checksum(own) != node.checksum:
                limits = f"{MOST_ITEMS:,} items or {MOST_BYTES // 2**20} MiB"
                self._report(path, f"it is over the limit of {limits}")
            return own
        if node.kind is Kind.WHOLE:
            new = self._unpickled_for(node)
            return self._claim(node, self._patched_whole(new, own, path))

        is_alike = _is_alike(own, node)
        if node.kind is Kind.OTHER or not (is_alike or node.is_complete):
            self._report_not_plain(node, own, path)
            return own
        if not is_alike:
            own = _MISSING  # The value is built anew.
        if node.kind is Kind.TUPLE:
            return self._claim(node, self._patched_tuple(node, own, path))
        return self._patched_mutable(node, own, path)

    def _claim(self, node: Node, value: Any) -> Any:
        self._objects[node] = value
        self._claimed_ids.add(id(value))
        return value

    def _patched_whole(self, new: Any, own: Any, path: str) -> Any:
        """Return `own` if it equals `new` or can be made to, and otherwise `new`."""
        if type(own) is not type(new) or id(own) in self._claimed_ids:
            return new
        if is_array(new):
            return _patched_array(new, own)
        if is_tensor(new):
            return _patched_tensor(new, own)
        # Equal values can still differ, as `Decimal("1.0")` and `Decimal("1.00")` do.
        if (repr(own) == repr(new) and own == new) or self._is_same_file(own, new):
            return own
        self.replaced.append(path)
        return new

    def _is_same_file(self, own: Any, new: Any) -> bool:
        """Whether two values are paths that differ only by the worker's own working folder."""
        if type(own) is not type(new) or not isinstance(own, (str, PurePath)) or not self._folder:
            return False
        return str(own).replace(self._folder, self._callers_folder) == str(new)

    def _patched_tuple(self, node: Node, own: Any, path: str) -> Any:
        own_items = items_of(own)
        items = self._patched_by_position(node.items, own, path)
        if own is _MISSING:
            cls = self._unpickled_for(node)
        elif _are_same_objects(own_items, items):
            return own
        else:
            cls = type(own)
        is_named_tuple = hasattr(cls, "_make")
        return cls._make(items) if is_named_tuple else cls(items)

    def _patched_mutable(self, node: Node, own: Any, path: str) -> Any:
        if own is _MISSING:
            target = make_blank(self._unpickled_for(node))
            if node.maxlen is not None:
                deque.__init__(target, (), node.maxlen)
        elif id(own) in self._claimed_ids:  # The caller has two objects where the import made one.
            target = copy.copy(own)
        else:
            target = own
        self._claim(node, target)  # This comes first, because the object may contain itself.
        self._patch_items(target, node, path)
        self.patch_attributes(target, node, path)
        return target

    def _patch_items(self, target: Any, node: Node, path: str) -> None:
        before = _contents_of(target)
        keys: list[Any] = []
        if issubclass(type(target), dict):
            keys, items = self._patched_by_key(node, before, path)
        else:
            items = self._patched_by_position(node.items, target, path)
        if keys == before.keys and _are_same_objects(items, before.items):
            return
        refill(target, keys, items)
        if len(items) > len(before.items):
            self._grown.append(before)

    def _patched_by_key(self, node: Node, own: _Contents, path: str) -> tuple[list[Any], list[Any]]:
        """Return the keys and items for a dict, without the entries that cannot be had here."""
        own_by_key = dict(zip(own.keys, own.items))
        all_keys = self._patched_by_position(node.keys, _MISSING, path)
        keys = []
        items = []
        for key, description in zip(all_keys, node.items):
            own_item = own_by_key.get(key, _MISSING)
            item = self._patched(description, own_item, _item_path(path, key, description))
            if item is not _MISSING:
                keys.append(key)
                items.append(item)
        return keys, items

    def _patched_by_position(self, descriptions: Sequence[Any], own: Any, path: str) -> list[Any]:
        """Return the items for a container like `own`. Raise if any cannot be had here."""
        own_items = [] if is_set(own) else items_of(own)
        own_items += [_MISSING] * (len(descriptions) - len(own_items))
        items = []
        for index, description in enumerate(descriptions):
            item_path = _item_path(path, index, description)
            item = self._patched(description, own_items[index], item_path)
            if item is _MISSING:
                raise LookupError(f"{item_path} is missing")
            items.append(item)
        return items

    def _report_not_plain(self, node: Node, own: Any, path: str) -> None:
        """Warn only if a setting seems to be lost. Most modules have a logger or a lock."""
        is_private = path.rpartition(".")[2].startswith("_")
        is_setting = type(own) in SCALARS or node.kind is not Kind.OTHER
        if is_setting and not is_private:
            self._report(path, "it is, or holds, something that is not a plain value")

    def _report(self, path: str, reason: str) -> None:
        if self._reports:
            log.warning(
                "workers do not have your value of %s, because %s. Pass it to the factory, or set "
                "it in the backend's initializer.",
                path,
                reason,
            )


def working_folder() -> str:
    """Return the working folder, or an empty string if that folder has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def _is_alike(own: Any, node: Node) -> bool:
    """Whether the worker's value has the right class and shape to be patched into the caller's."""
    if name_of(type(own)) != node.class_name or maxlen_of(own) != node.maxlen:
        return False
    if node.is_complete or issubclass(type(own), dict):
        return True
    # Items that are not plain can be matched with the worker's only by their positions.
    return not is_set(own) and len(items_of(own)) == len(node.items)


def _patched_array(new: Any, own: Any) -> Any:
    if own.shape != new.shape or own.dtype != new.dtype:
        return new
    if own.tobytes() == new.tobytes():
        return own
    if not own.flags.writeable or not own.flags.owndata:
        return new
    own[...] = new
    return own


def _patched_tensor(new: Any, own: Any) -> Any:
    fits = (own.shape, own.dtype, own.device) == (new.shape, new.dtype, new.device)
    if not fits or is_shared_memory(own) or not own.is_contiguous():
        return new
    own.detach().copy_(new.detach())
    return own


def _restore_keeping_new_keys(wanted: _Contents, keys_before_import: list[Any]) -> None:
    """Put back a container's patched contents. A dict also keeps the keys that only we have."""
    known = {*keys_before_import, *wanted.keys}
    keys = list(wanted.keys)
    items = list(wanted.items)
    now = _contents_of(wanted.container)
    for key, item in zip(now.keys, now.items):
        if key not in known:
            keys.append(key)
            items.append(item)
    refill(wanted.container, keys, items)


def _item_path(path: str, key: object, description: Any) -> str:
    """Return the path of an item. A scalar goes by its container's path, which is quicker."""
    return f"{path}[{key!r}]" if type(description) is Node else path


def _are_same_objects(first: list[Any], second: list[Any]) -> bool:
    return [id(each) for each in first] == [id(each) for each in second]
