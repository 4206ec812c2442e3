"""Describing the plain values in the user's own modules. `module_values.py` has the whole story.

A description is a graph of `Node`s. Nothing in it has to be imported to be read, so a worker pays
only for the modules that it uses. An atom, such as a number or a string, describes itself.
"""

from __future__ import annotations

import collections
import enum
import pickle
import sys
import zlib
from collections.abc import Collection
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from remoteobj._wire import script
from remoteobj._wire.arrays import is_array, is_shared_memory
from remoteobj._wire.serialize import PICKLING_ERRORS, CarefulPickler, Sealed, seal
from remoteobj._wire.tensors import tensor_bytes, tensor_class

MOST_ITEMS = 50_000  # In one container, with all that is nested in it.
MOST_BYTES = 4 * 2**20  # In one array or string.
_MOST_BYTES_IN_ALL = 32 * 2**20
_SMALL_BYTES = 2**16  # An array of this size is sent even when that total is used up.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

# A dict or object with so few entries, so near to its module, is a group of settings. Each entry
# has the limits to itself, so that one large table does not hold back the others.
_GROUP_ENTRIES = 200
_GROUP_DEPTH = 3
_DEEPEST = 50
_CHECKED_BYTES = 16 * 2**20

# The modules whose objects are single values, which are sent whole.
_VALUE_MODULES = {"pathlib", "datetime", "decimal", "fractions", "uuid", "ipaddress", "zoneinfo"}
_VALUE_CLASSES = {"builtins.range", "builtins.slice", "re.Pattern", "torch.device", "torch.dtype"}
# The classes, and the packages of classes, whose objects keep all their state in attributes.
_RECORD_CLASSES = (
    *("builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol", "types.SimpleNamespace"),
    *("argparse.Namespace", "argparse._AttributeHolder", "collections.abc.", "collections.User"),
    *("pydantic.main.", "pydantic.v1.", "pydantic.utils.", "pydantic_settings.", "omegaconf."),
    *("ml_collections.", "gymnasium.spaces.", "gym.spaces."),
)
# An object that holds one of these is a client. Its port or pid describes its own connection.
_CONNECTIONS = {
    *("socket.socket", "subprocess.Popen", "threading.Thread", "sqlite3.Connection"),
    *("multiprocessing.process.BaseProcess", "multiprocessing.connection._ConnectionBase"),
}
_CONTAINERS = dict, list, set, collections.deque


class Kind(enum.Enum):
    OTHER = "something that is not plain"
    LARGE = "a plain value over the limit"
    WHOLE = "a value that is pickled whole, or code that is pickled by its name"
    TUPLE = "a tuple or a frozenset"
    MUTABLE = "a container, or an object with attributes"
    DEFINITION = "a module, or a class or function in the place where it is defined"


class Node:
    """One object of the caller's. An object that is in several places has one node."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.class_name = ""
        self.pickled: Sealed | None = None  # The value if it is WHOLE, or else its class.
        self.checksum: object = None
        self.maxlen: int | None = None  # A deque's.
        self.items: list[Any] = []  # For a dict, the values.
        self.keys: list[Any] = []
        self.attributes: dict[str, Any] = {}
        self.is_complete = kind not in (Kind.OTHER, Kind.LARGE)  # All that it holds is plain.


class Describer:
    def __init__(self, own_modules: Collection[str]) -> None:
        self._own_modules = {*own_modules, *script.MAIN_NAMES}
        self._kinds: dict[type, Kind] = {}
        self._classes: dict[type, Sealed | None] = {}
        self._other = Node(Kind.OTHER)
        self._bytes_left = _MOST_BYTES_IN_ALL
        # By id. Each entry holds its object too, so that the id is not used again.
        self._nodes: dict[int, tuple[object, Node]] = {}
        for each in sys.path, sys.argv, sys.modules, sys.meta_path:
            self._nodes[id(each)] = each, self._other

    def definition(self, value: Any, module: str, name: str = "") -> Node:
        node = Node(Kind.DEFINITION)
        for key, each in attributes_of(value).items():
            path = f"{name}.{key}" if name else key
            try:
                if _is_defined_at(each, module, path):
                    node.attributes[key] = self.definition(each, module, path)
                else:
                    node.attributes[key] = self._describe(each, depth=0, is_measured=False)
            except Exception:  # Another thread has changed it, or its class has odd hooks.
                node.attributes[key] = self._other
        return node

    def kind_of(self, value: object) -> Kind:
        cls = type(value)
        if cls not in self._kinds:
            self._kinds[cls] = self._classify(value)
        return self._kinds[cls]

    def _classify(self, value: object) -> Kind:
        cls = type(value)
        numpy = sys.modules.get("numpy")
        if issubclass(cls, (type, FunctionType, BuiltinFunctionType, enum.Enum, bytearray, *ATOMS)):
            return Kind.WHOLE
        if is_array(value) or is_tensor(value):
            return Kind.WHOLE
        if type(numpy) is ModuleType and issubclass(cls, (numpy.generic, numpy.dtype, numpy.ufunc)):
            return Kind.WHOLE
        if str(cls.__module__).split(".")[0] in _VALUE_MODULES or name_of(cls) in _VALUE_CLASSES:
            return Kind.WHOLE
        if issubclass(cls, (tuple, frozenset)):
            is_simple = cls in (tuple, frozenset) or hasattr(cls, "_make")
            return Kind.TUPLE if is_simple else Kind.WHOLE
        if issubclass(cls, _CONTAINERS) or all(map(self._is_record_class, cls.__mro__)):
            return Kind.MUTABLE
        return Kind.OTHER

    def _is_record_class(self, cls: type) -> bool:
        return (
            cls.__module__ in self._own_modules
            or name_of(cls).startswith(_RECORD_CLASSES)
            or "__dataclass_fields__" in vars(cls)
            or "__attrs_attrs__" in vars(cls)
        )

    def _describe(self, value: Any, depth: int, is_measured: bool) -> Any:
        cls = type(value)
        if cls in ATOMS and (cls not in (str, bytes) or len(value) <= MOST_BYTES):
            return value
        if id(value) in self._nodes:
            return self._nodes[id(value)][1]
        kind = self.kind_of(value)
        if (
            kind is Kind.OTHER
            or depth > _DEEPEST
            or (kind is Kind.WHOLE and is_shared_memory(value))
        ):
            return self._other
        if kind is Kind.MUTABLE and _is_client(value):
            return self._other
        if kind is Kind.WHOLE:
            node = self._whole(value)
            self._nodes[id(value)] = value, node
            return node

        is_group = depth < _GROUP_DEPTH and _is_group(value)
        if not is_measured and not is_group and self._has_too_many_items(value):
            node = _large(value)
            self._nodes[id(value)] = value, node
            return node
        node = Node(kind)
        self._nodes[id(value)] = value, node
        self._fill(node, value, depth + 1, is_measured or not is_group)
        return node

    def _fill(self, node: Node, value: Any, depth: int, is_measured: bool) -> None:
        def describe_all(values: list[Any]) -> list[Any]:
            if (
                ATOMS.issuperset(map(type, values))
                and sum(map(sys.getsizeof, values)) <= MOST_BYTES
            ):
                return values  # A shortcut for the commonest case.
            parts = [self._describe(each, depth, is_measured) for each in values]
            if not all(map(is_complete, parts)):
                node.is_complete = False
            return parts

        cls = type(value)
        if cls not in self._classes:
            self._classes[cls] = _pickle(cls) if _can_be_sent(cls) else None
        node.class_name = name_of(cls)
        node.maxlen = maxlen_of(value)
        node.pickled = self._classes[cls]
        node.is_complete = node.pickled is not None
        node.keys = describe_all(keys_of(value))
        if not all(map(is_complete, node.keys)):
            node.kind = Kind.OTHER
            return
        node.items = describe_all(items_of(value))
        attributes = attributes_of(value)
        node.attributes = dict(zip(attributes, describe_all(list(attributes.values()))))

    def _whole(self, value: Any) -> Node:
        if not _can_be_sent(value):
            return self._other
        size = _bytes_in(value)
        if size > max(_SMALL_BYTES, min(MOST_BYTES, self._bytes_left)):
            return _large(value)
        self._bytes_left -= size
        node = Node(Kind.WHOLE)
        node.pickled = _pickle(value)
        return node if node.pickled else self._other

    def _has_too_many_items(self, value: Any) -> bool:
        count = 0
        seen = {id(value)}
        waiting = [value]
        while waiting:
            container = waiting.pop()
            if _length(container) + count > MOST_ITEMS:
                return True
            parts = [*items_of(container), *attributes_of(container).values()]
            count += len(parts)
            for part in parts:
                if type(part) in ATOMS or id(part) in seen:
                    continue
                seen.add(id(part))
                if self.kind_of(part) in (Kind.TUPLE, Kind.MUTABLE):
                    waiting.append(part)
                else:
                    count += 10 + min(_bytes_in(part), MOST_BYTES) // 1024  # Pickling is slower.
        return count > MOST_ITEMS


def is_complete(part: Any) -> bool:
    return type(part) is not Node or part.is_complete


def is_tensor(value: object) -> bool:
    return type(value) is tensor_class()


def name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def container_class(value: object) -> Any:
    """The built-in class whose methods reach the items, past any hook of a subclass."""
    if type(value) in (dict, list, tuple):
        return type(value)
    for cls in collections.OrderedDict, *_CONTAINERS, tuple, frozenset:
        if issubclass(type(value), cls):
            return cls
    return None


def maxlen_of(value: Any) -> int | None:
    return value.maxlen if issubclass(type(value), collections.deque) else None


def keys_of(value: Any) -> list[Any]:
    return list(container_class(value).keys(value)) if issubclass(type(value), dict) else []


def items_of(value: Any) -> list[Any]:
    cls = container_class(value)
    if cls is None:
        return []
    return list(cls.values(value) if issubclass(cls, dict) else cls.__iter__(value))


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object stores itself. Reading them runs none of its code."""
    cls = type(value)
    if cls is FunctionType:  # A default is often a setting that the import has read.
        return {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    if cls in (dict, list, set, tuple):
        return {}
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        own = vars(value) if issubclass(cls, type) else object.__getattribute__(value, "__dict__")
        found = {name: each for name, each in own.copy().items() if type(name) is str}
    if issubclass(cls, enum.EnumMeta):
        return {}
    if issubclass(cls, (type, ModuleType)):
        return {name: each for name, each in found.items() if not _is_pythons(name, each)}
    if cls is collections.defaultdict:
        found["default_factory"] = value.default_factory
    for base in cls.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def checksum(value: Any) -> object:
    """Equal in two processes if a large value is. To be quick, it covers part of a huge one."""
    total = 0
    bytes_left = _CHECKED_BYTES

    def write(data: Any) -> None:
        nonlocal total, bytes_left
        view = pickle.PickleBuffer(data).raw()[:bytes_left]
        total = zlib.crc32(view, total)
        bytes_left -= len(view)
        if not bytes_left:
            raise script.TooLarge

    with suppress(*PICKLING_ERRORS):
        step = 1 + _bytes_in(value) // _CHECKED_BYTES
        if is_tensor(value):
            write(tensor_bytes(value.reshape(-1)[::step]))
        elif is_array(value):
            write(value.flat[::step].tobytes() if step > 1 else value.tobytes())
        elif container_class(value) in (set, frozenset):  # Their order differs between processes.
            total = sum(zlib.crc32(ascii(each).encode()) for each in value)
        else:
            pickler = pickle.Pickler(SimpleNamespace(write=write), 5)
            pickler.fast = True  # So that it does not record which equal strings are one object.
            pickler.dump(value)
    return _length(value), _bytes_in(value), total


def _is_client(value: object) -> bool:
    classes = {type(each) for each in attributes_of(value).values()} - ATOMS
    return any(name_of(base) in _CONNECTIONS for cls in classes for base in cls.__mro__)


def _large(value: Any) -> Node:
    node = Node(Kind.LARGE)
    node.checksum = checksum(value)
    return node


def _length(value: Any) -> int:
    cls = container_class(value)
    return int(cls.__len__(value)) if cls else 0


def _bytes_in(value: Any) -> int:
    if type(value) in (str, bytes, bytearray):
        return len(value)
    if is_array(value) or is_tensor(value):
        return int(value.nbytes)
    return 0


def _is_group(value: Any) -> bool:
    has_names = container_class(value) is None or issubclass(type(value), dict)
    return has_names and _length(value) + len(attributes_of(value)) <= _GROUP_ENTRIES


def _is_pythons(name: str, value: object) -> bool:
    """Whether an attribute of a module or class is bookkeeping, such as `__file__`."""
    return name.startswith("__") and name.endswith("__") and type(value) is not FunctionType


def _is_defined_at(value: Any, module: str, path: str) -> bool:
    if type(value) is FunctionType:
        # The methods that `dataclass` writes do not know their own place.
        is_generated = value.__code__.co_filename == "<string>" and path.endswith(".__init__")
        if is_generated:
            return True
    elif not issubclass(type(value), type):
        return False
    return bool(value.__module__ == module and value.__qualname__ == path)


def _can_be_sent(value: Any) -> bool:
    """Code must have a name or be the script's. A copy of a module's lambda has other globals."""
    if type(value) is BuiltinFunctionType:
        return value.__self__ is None or type(value.__self__) is ModuleType
    if is_tensor(value):
        return bool(value.is_cpu)
    if not issubclass(type(value), (type, FunctionType)):
        return not (is_array(value) and value.dtype.hasobject)
    if value.__module__ in script.MAIN_NAMES:
        return True
    found = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _pickle(value: Any) -> Sealed | None:
    try:
        return seal(CarefulPickler(MOST_BYTES).bundle(value))
    except PICKLING_ERRORS:
        return None
