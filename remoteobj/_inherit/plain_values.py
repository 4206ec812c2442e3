"""Describing the plain values in the user's own modules. `module_values.py` says why.

A *plain value* is data that means the same in any process: a number, string, path or array, or a
container or record of such values. A lock, a socket or a loaded model is not plain.

The *description* of a scalar is the scalar itself. That of any other value is a `Node`, which holds
the descriptions of what the value contains. Nothing has to be imported to read a description, so a
worker pays only for the modules that it uses.
"""

from __future__ import annotations

import enum
import pickle
import sys
import zlib
from collections.abc import Collection
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from remoteobj._inherit.contents import (
    MUTABLE_CONTAINERS,
    attributes_of,
    container_class,
    is_set,
    items_of,
    keys_of,
    length_of,
    maxlen_of,
    name_of,
)
from remoteobj._wire import script
from remoteobj._wire.arrays import is_array, is_shared_memory
from remoteobj._wire.multiprocessing_internals import CONNECTION_CLASS
from remoteobj._wire.serialize import ATOMS, PICKLING_ERRORS, CarefulPickler, Sealed, seal
from remoteobj._wire.tensors import tensor_bytes, tensor_class

SCALARS = ATOMS | {complex}

# A value over these limits is not sent, because that would slow down every start.
MOST_ITEMS = 50_000  # In one container, with all that is nested in it.
MOST_BYTES = 4 * 2**20  # In one array or string.
_MOST_BYTES_IN_ALL = 32 * 2**20
_SMALL_BYTES = 2**16  # An array of this size is sent even when that total is used up.
_MOST_DEPTH = 50
# A value that has to be pickled is slower to describe, so it counts as several items.
_ITEMS_PER_PICKLE = 10
_BYTES_PER_ITEM = 1024
_CHECKSUM_BYTES = 16 * 2**20  # How much of a large value its checksum covers.

# A dict or object with so few entries, so near to its module, is a group of settings. Each entry
# has the limits to itself, so that one large table does not keep the other entries from being sent.
_GROUP_ENTRIES = 200
_GROUP_DEPTH = 3

# The objects of these classes and modules are single values, which are pickled whole.
_WHOLE_BASES = (type, FunctionType, BuiltinFunctionType, enum.Enum, bytearray, *SCALARS)
_WHOLE_MODULES = {"pathlib", "datetime", "decimal", "fractions", "uuid", "ipaddress", "zoneinfo"}
_WHOLE_CLASSES = {"builtins.range", "builtins.slice", "re.Pattern", "torch.device", "torch.dtype"}
# A *record* keeps all its state in attributes. These are how the names of such classes begin.
_RECORD_PREFIXES = (
    "builtins.object",
    "abc.ABC",
    "typing.Generic",
    "typing.Protocol",
    "types.SimpleNamespace",
    "argparse.Namespace",
    "argparse._AttributeHolder",
    "collections.abc.",
    "collections.User",
    "pydantic.main.",
    "pydantic.v1.",
    "pydantic.utils.",
    "pydantic_settings.",
    "omegaconf.",
    "ml_collections.",
    "gymnasium.spaces.",
    "gym.spaces.",
)
# An object that holds one of these is a *client*. Its port or pid describes its own connection, so
# a worker's client must keep its own values.
_CONNECTION_CLASSES = {
    "socket.socket",
    "subprocess.Popen",
    "threading.Thread",
    "sqlite3.Connection",
    "multiprocessing.process.BaseProcess",
    CONNECTION_CLASS,
}


class Kind(enum.Enum):
    """What a `Node` describes."""

    OTHER = "something that is not plain"
    LARGE = "a plain value over the limit"
    WHOLE = "a value that is pickled whole, or code that is pickled by its name"
    TUPLE = "a tuple or a frozenset"
    MUTABLE = "a container, or an object with attributes"
    DEFINITION = "a module, or a class or function in the place where it is defined"


class Node:
    """The description of one of the caller's objects. An object in several places has one node."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.class_name = ""
        self.pickled: Sealed | None = None  # The value if it is WHOLE, or else its class.
        self.checksum: object = None  # Only for a LARGE value.
        self.maxlen: int | None = None  # Only for a deque.
        # These three hold descriptions. The items of a dict are its values.
        self.keys: list[Any] = []
        self.items: list[Any] = []
        self.attributes: dict[str, Any] = {}
        # Whether the node says everything about the object, so that a worker could build it anew.
        self.is_complete = kind not in (Kind.OTHER, Kind.LARGE)


class Describer:
    """Describes modules for one group of workers. The modules share its nodes and its limits."""

    def __init__(self, users_modules: Collection[str]) -> None:
        self._users_modules = {*users_modules, *script.MAIN_NAMES}
        self._kinds: dict[type, Kind] = {}
        self._pickled_classes: dict[type, Sealed | None] = {}
        self._not_plain = Node(Kind.OTHER)
        self._bytes_left = _MOST_BYTES_IN_ALL
        self._nodes: dict[int, Node] = {}  # By the id of the object.
        self._described: list[object] = []  # Keeps those objects alive, so that no id is reused.
        # A module may have a name for one of these, but a worker must keep its own.
        for interpreter_state in (sys.path, sys.argv, sys.modules, sys.meta_path):
            self._remember(interpreter_state, self._not_plain)

    def describe_definition(self, value: Any, module: str, qualified_name: str = "") -> Node:
        """Describe the attributes of a module, or of a class or function that it defines."""
        node = Node(Kind.DEFINITION)
        for name, attribute in attributes_of(value).items():
            path = f"{qualified_name}.{name}" if qualified_name else name
            try:
                if _is_defined_at(attribute, module, path):
                    node.attributes[name] = self.describe_definition(attribute, module, path)
                else:
                    node.attributes[name] = self._describe(attribute, depth=0, is_counted=False)
            except Exception:  # Another thread has changed the value, or its class has odd hooks.
                node.attributes[name] = self._not_plain
        return node

    def kind_of(self, value: object) -> Kind:
        """Return the kind that a value has by its class alone, whatever its size and contents."""
        cls = type(value)
        if cls not in self._kinds:
            self._kinds[cls] = self._classify(value)
        return self._kinds[cls]

    def _classify(self, value: object) -> Kind:
        cls = type(value)
        if _is_pickled_whole(value):
            return Kind.WHOLE
        if issubclass(cls, (tuple, frozenset)):
            can_be_made_from_items = cls in (tuple, frozenset) or hasattr(cls, "_make")
            return Kind.TUPLE if can_be_made_from_items else Kind.WHOLE
        if issubclass(cls, MUTABLE_CONTAINERS):
            return Kind.MUTABLE
        if all(self._is_record_class(base) for base in cls.__mro__):
            return Kind.MUTABLE
        return Kind.OTHER

    def _is_record_class(self, cls: type) -> bool:
        return (
            cls.__module__ in self._users_modules
            or name_of(cls).startswith(_RECORD_PREFIXES)
            or "__dataclass_fields__" in vars(cls)
            or "__attrs_attrs__" in vars(cls)
        )

    def _describe(self, value: Any, depth: int, is_counted: bool) -> Any:
        """Return the description of any value.

        `is_counted` says that the value is inside a container that is known to be within the limit.
        """
        cls = type(value)
        if cls in SCALARS and (cls not in (str, bytes) or len(value) <= MOST_BYTES):
            return value
        if id(value) in self._nodes:
            return self._nodes[id(value)]

        kind = self.kind_of(value)
        if kind is Kind.OTHER or depth > _MOST_DEPTH:
            return self._not_plain
        if kind is Kind.WHOLE:
            if is_shared_memory(value):
                return self._not_plain
            return self._remember(value, self._describe_whole(value))
        if kind is Kind.MUTABLE and _is_client(value):
            return self._not_plain

        is_group = depth < _GROUP_DEPTH and _is_group_of_settings(value)
        if not is_counted and not is_group:
            if self._has_too_many_items(value):
                return self._remember(value, _describe_large(value))
            is_counted = True
        # The node is remembered before it is filled, because the value may contain itself.
        node = self._remember(value, Node(kind))
        self._fill(node, value, depth + 1, is_counted)
        return node

    def _remember(self, value: object, node: Node) -> Node:
        self._described.append(value)
        self._nodes[id(value)] = node
        return node

    def _fill(self, node: Node, value: Any, depth: int, is_counted: bool) -> None:
        """Describe the class, items and attributes of a container or a record."""

        def describe_all(values: list[Any]) -> list[Any]:
            if _are_small_scalars(values):  # A shortcut for the commonest case.
                return values
            descriptions = [self._describe(each, depth, is_counted) for each in values]
            if not _are_complete(descriptions):
                node.is_complete = False
            return descriptions

        cls = type(value)
        if cls not in self._pickled_classes:
            self._pickled_classes[cls] = _pickle(cls) if _can_be_sent(cls) else None
        node.class_name = name_of(cls)
        node.maxlen = maxlen_of(value)
        node.pickled = self._pickled_classes[cls]
        node.is_complete = node.pickled is not None
        node.keys = describe_all(keys_of(value))
        if not _are_complete(node.keys):  # A worker could not tell which item belongs where.
            node.kind = Kind.OTHER
            return
        node.items = describe_all(items_of(value))
        attributes = attributes_of(value)
        descriptions = describe_all(list(attributes.values()))
        node.attributes = dict(zip(attributes, descriptions))

    def _describe_whole(self, value: Any) -> Node:
        if not _can_be_sent(value):
            return self._not_plain
        size = _bytes_in(value)
        if size > _SMALL_BYTES and size > min(MOST_BYTES, self._bytes_left):
            return _describe_large(value)
        self._bytes_left -= size
        node = Node(Kind.WHOLE)
        node.pickled = _pickle(value)
        return node if node.pickled else self._not_plain

    def _has_too_many_items(self, value: Any) -> bool:
        """Count all that is nested in a value, and stop as soon as it is over `MOST_ITEMS`."""
        count = 0
        seen = {id(value)}
        to_visit = [value]
        while to_visit:
            container = to_visit.pop()
            if length_of(container) + count > MOST_ITEMS:
                return True
            children = [*items_of(container), *attributes_of(container).values()]
            count += len(children)
            for child in children:
                if type(child) in SCALARS or id(child) in seen:
                    continue
                seen.add(id(child))
                if self.kind_of(child) in (Kind.TUPLE, Kind.MUTABLE):
                    to_visit.append(child)
                else:
                    size = min(_bytes_in(child), MOST_BYTES)
                    count += _ITEMS_PER_PICKLE + size // _BYTES_PER_ITEM
        return count > MOST_ITEMS


def is_tensor(value: object) -> bool:
    return type(value) is tensor_class()


def _is_pickled_whole(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, _WHOLE_BASES) or is_array(value) or is_tensor(value):
        return True
    numpy = sys.modules.get("numpy")
    if type(numpy) is ModuleType and issubclass(cls, (numpy.generic, numpy.dtype, numpy.ufunc)):
        return True
    package = str(cls.__module__).partition(".")[0]
    return package in _WHOLE_MODULES or name_of(cls) in _WHOLE_CLASSES


def _are_small_scalars(values: list[Any]) -> bool:
    # Hot path: a table may have many thousands of items, and `map` keeps these loops in C.
    return SCALARS.issuperset(map(type, values)) and sum(map(sys.getsizeof, values)) <= MOST_BYTES


def _are_complete(descriptions: list[Any]) -> bool:
    return all(each.is_complete for each in descriptions if type(each) is Node)


def _is_client(value: object) -> bool:
    classes = {type(each) for each in attributes_of(value).values()} - SCALARS
    return any(name_of(base) in _CONNECTION_CLASSES for cls in classes for base in cls.__mro__)


def _is_group_of_settings(value: Any) -> bool:
    has_named_entries = container_class(value) is None or issubclass(type(value), dict)
    return has_named_entries and length_of(value) + len(attributes_of(value)) <= _GROUP_ENTRIES


def _is_defined_at(value: Any, module: str, path: str) -> bool:
    """Whether a value is the class or function that `module` defines under the name `path`."""
    if type(value) is FunctionType:
        # The `__init__` that `dataclass` generates does not know its own qualified name.
        is_generated = value.__code__.co_filename == "<string>" and path.endswith(".__init__")
        if is_generated:
            return True
    elif not issubclass(type(value), type):
        return False
    return bool(value.__module__ == module and value.__qualname__ == path)


def _can_be_sent(value: Any) -> bool:
    """Whether a value that is pickled whole would mean the same in a worker."""
    if type(value) is BuiltinFunctionType:  # A bound method would bring a copy of its object.
        return value.__self__ is None or type(value.__self__) is ModuleType
    if is_tensor(value):
        return bool(value.is_cpu)
    if issubclass(type(value), (type, FunctionType)):
        # A copy of a module's lambda or local function would have other globals than the module.
        return value.__module__ in script.MAIN_NAMES or script.is_importable(value)
    return not (is_array(value) and value.dtype.hasobject)


def _pickle(value: Any) -> Sealed | None:
    try:
        return seal(CarefulPickler(MOST_BYTES).bundle(value))
    except PICKLING_ERRORS:
        return None


# Values over the limit


def _bytes_in(value: Any) -> int:
    """Return the size of a string, an array or a tensor, or 0 for any other value."""
    if type(value) in (str, bytes, bytearray):
        return len(value)
    if is_array(value) or is_tensor(value):
        return int(value.nbytes)
    return 0


def _describe_large(value: Any) -> Node:
    node = Node(Kind.LARGE)
    node.checksum = checksum(value)
    return node


def checksum(value: Any) -> object:
    """Return something by which a worker can tell whether its large value equals the caller's.

    To be quick, it covers only a sample of a huge array, and only the start of any other value.
    """
    total = 0
    bytes_left = _CHECKSUM_BYTES

    def write(data: Any) -> None:
        nonlocal total, bytes_left
        memory = pickle.PickleBuffer(data).raw()[:bytes_left]
        total = zlib.crc32(memory, total)
        bytes_left -= len(memory)
        if not bytes_left:
            raise script.TooLarge

    with suppress(*PICKLING_ERRORS):
        step = 1 + _bytes_in(value) // _CHECKSUM_BYTES
        if is_tensor(value):
            write(tensor_bytes(value.reshape(-1)[::step]))
        elif is_array(value):
            sample = value.flat[::step] if step > 1 else value
            write(sample.tobytes())
        elif is_set(value):  # A sum does not depend on the order of the items.
            total = sum(zlib.crc32(ascii(each).encode()) for each in value)
        else:
            pickler = pickle.Pickler(SimpleNamespace(write=write), 5)
            pickler.fast = True  # Otherwise it would record which equal strings are one object.
            pickler.dump(value)
    return length_of(value), _bytes_in(value), total
