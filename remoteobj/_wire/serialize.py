"""Values to packets and back: marshal or plain pickle where that is right, else cloudpickle."""

from __future__ import annotations

import copyreg
import io
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar, Union

from remoteobj._errors import ClosedError, SerializationError
from remoteobj._wire import foreign, script
from remoteobj._wire.aliases import is_alias, reduce_alias
from remoteobj._wire.connections import is_connection, reduce_connection
from remoteobj._wire.foreign import cloudpickle
from remoteobj._wire.tensors import reduce_tensor, tensor_class
from remoteobj._wire.views import is_array

T = TypeVar("T")


class Bundle(NamedTuple):
    """A pickle, and the array memory that it refers to without containing."""

    data: Any
    buffers: Sequence[Any]


Packet = Union[bytes, bytearray, Bundle]
# A packet that can be kept or pickled: its data in chunks, and copies of its buffers.
Sealed = tuple[list[bytes], list[bytes]]

# Pickling runs the user's code, which may raise anything or even try to exit.
PICKLING_ERRORS = (Exception, SystemExit)

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_SHORT_ATOMS = ATOMS - {str, bytes}
_CHUNK_BYTES = 64 * 1024
_PICKLE_STARTS_WITH = pickle.PROTO[0]  # Which marshal never does.
_LAZY_IMPORT: Any = getattr(types, "LazyImportType", None)  # From Python 3.15 on.

_plain_types: set[type] = set()
_named_classes: set[type] = set()  # Kept even if redefined, for a worker may send one back.
_complete_classes: weakref.WeakSet[type] = weakref.WeakSet()


def plain(kind: type[T]) -> type[T]:
    """Promise that a named tuple holds nothing but `ATOMS` in tuples, lists and dicts.

    It then arrives as a bare tuple. It travels by marshal, which is faster than pickle, but which
    would turn an array or a NumPy scalar into bytes without a word.
    """
    _plain_types.add(kind)
    return kind


def dumps(value: Any) -> Packet:
    """Serialise `value`. The packet's buffers are views of its arrays, not copies."""
    if type(value) in _plain_types:
        return dumps_atoms(tuple(value))
    if type(value) in _SHORT_ATOMS:
        return marshal.dumps(value)
    buffers: list[pickle.PickleBuffer] = []
    try:
        if foreign.reducers or "torch" in sys.modules:
            data = _pickle_with_reducers(value, buffers)
        else:
            data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    except Exception:
        return dumps_carefully(value)
    # Plain pickle succeeds on these, and then a script's class is missing on the other side,
    # a strided array has lost its byte order, a pipe is another file, or a read-only array is
    # still read-only. (`find` is much faster than `in` for bytes.)
    if (
        data.find(b"_main__") >= 0
        or data.find(b"_reconstruct") >= 0
        or data.find(b"multiprocessing.connection") >= 0
        or ((by_value := _modules_sent_by_value()) and by_value != {script.SPAWNED_NAME})
    ):
        return dumps_carefully(value)
    if not buffers:
        return data
    views = [buffer.raw() for buffer in buffers]
    return dumps_carefully(value) if any(view.readonly for view in views) else Bundle(data, views)


def are_atoms(arguments: tuple[Any, Any]) -> bool:
    """Whether a command's arguments are all positional `ATOMS`, which nothing can change."""
    return not arguments[1] and ATOMS.issuperset(map(type, arguments[0]))


def dumps_atoms(value: Any) -> Packet:
    """`dumps`, for nothing but `ATOMS` in tuples, lists and dicts."""
    try:
        return marshal.dumps(value)
    except ValueError:  # It stops at 2 GiB.
        return dumps(value)


def _pickle_with_reducers(value: object, buffers: list[pickle.PickleBuffer]) -> bytes:
    pickler = pickle.Pickler(output := io.BytesIO(), 5, buffer_callback=buffers.append)
    tensors: dict[Any, Any] = {tensor_class(): reduce_tensor}
    pickler.dispatch_table = copyreg.dispatch_table | foreign.reducers | tensors
    pickler.dump(value)
    return output.getvalue()


def dumps_carefully(value: object) -> Bundle:
    return CarefulPickler().bundle(value)


def loads(packet: Packet) -> Any:
    """Unpickle a packet, whose buffers become the memory of the arrays."""
    data, buffers = packet if isinstance(packet, Bundle) else (packet, None)
    if data[0] != _PICKLE_STARTS_WITH:
        return marshal.loads(data)
    return foreign.unpickle(data, buffers=buffers)


def seal(packet: Packet, known: dict[bytes, bytes] | None = None) -> Sealed:
    """Detach a packet from its arrays. Packets sealed with one `known` share their equal parts."""
    data, views = packet if isinstance(packet, Bundle) else (packet, ())
    if known is None:
        return [bytes(data)], list(map(bytes, views))
    chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
    return (
        [known.setdefault(chunk, chunk) for chunk in map(bytes, chunks)],
        [known.setdefault(buffer, buffer) for buffer in map(bytes, views)],
    )


def reopen(sealed: Sealed) -> Packet:
    """A packet with memory of its own."""
    chunks, buffers = sealed
    return Bundle(b"".join(chunks), list(map(bytearray, buffers)))


def unseal(sealed: Sealed) -> Any:
    """Make a new copy of a sealed packet's value."""
    return loads(reopen(sealed))


class Pickled:
    """A copy of a value as it is now, which unpickles as the value itself."""

    def __init__(self, value: Any) -> None:
        self._sealed = seal(dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return unseal, (self._sealed,)


def introduce(values: Iterable[object]) -> script.Fingerprints:
    """Give the classes in `values` their identity now, so that a fork of us shares it.

    Return the fingerprints of the script's globals that they use.
    """
    fingerprints: script.Fingerprints = {}
    for value in values:
        pickler = CarefulPickler()
        pickler.fingerprints = fingerprints
        with suppress(Exception):
            pickler.bundle(value)
    return fingerprints


def serialization_error(attempt: str, cause: BaseException) -> Exception:
    if type(cause) is ClosedError:  # From a reference that has ended.
        return cause
    error = SerializationError(f"could not {attempt}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


_modules_sent_by_value = cloudpickle.list_registry_pickle_by_value
_cloudpickle_internals = sys.modules[cloudpickle.Pickler.__module__]


def is_sent_by_value(function: FunctionType) -> bool:
    """Whether it travels as code, with its closure and globals, and not by its name."""
    return not _cloudpickle_internals._should_pickle_by_reference(function)


def globals_used_by(function: FunctionType) -> dict[str, Any]:
    """Those that travel with a function that is sent by value."""
    _resolve_lazy_imports(function)
    names = _cloudpickle_internals._extract_code_globals(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _resolve_lazy_imports(function: FunctionType) -> None:
    """Import what a function uses, as calling it would. A pending import cannot be pickled."""
    if _LAZY_IMPORT is None:
        return
    namespace = function.__globals__
    for name in _cloudpickle_internals._extract_code_globals(function.__code__):
        if type(namespace.get(name)) is _LAZY_IMPORT:
            namespace[name] = namespace[name].resolve()
        _import_lazy_submodules(namespace.get(name), function.__code__.co_names)


def _import_lazy_submodules(package: object, names: Sequence[str]) -> None:
    """After `lazy import a.b`, the submodule is imported only when `a.b` is looked up."""
    if type(package) is not ModuleType:
        return
    pending = [f"{each}." for each in list(sys.lazy_modules)]  # type: ignore[attr-defined]
    for name in names:
        prefix = f"{package.__name__}.{name}."
        if any(each.startswith(prefix) for each in pending):
            submodule = getattr(package, name, None)
            _import_lazy_submodules(submodule, [each for each in names if each != name])


def tracking_id(cls: type) -> str | None:
    """The name by which both processes know a class that has travelled by value."""
    return _cloudpickle_internals._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(cls)  # type: ignore[no-any-return]


def tracked_class(name: str) -> type | None:
    """This process's class for a `tracking_id`."""
    return _cloudpickle_internals._DYNAMIC_CLASS_TRACKER_BY_ID.get(name)  # type: ignore[no-any-return]


def is_pickling_for_worker(frame: FrameType) -> bool:
    """Given the frame that has called a `__reduce_ex__`: whether the pickle is one of ours."""
    while frame.f_globals is vars(_cloudpickle_internals) and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("remoteobj.")


def _reduce_array(array: Any) -> Any:
    np = sys.modules["numpy"]
    if array.dtype.hasobject:
        return array.__reduce__()
    if not array.nbytes:
        return np.empty, (array.shape, array.dtype)
    memory = np.require(array, requirements=("C", "W")).reshape(-1).view(np.uint8)
    return np.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(memory))


class CarefulPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, made right for arrays and for the script's code.

    It gives up on a function that uses a global of more than `largest_global` bytes.
    """

    def __init__(self, largest_global: int = sys.maxsize, output: io.BytesIO | None = None) -> None:
        self._output = io.BytesIO() if output is None else output
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._output, 5, buffer_callback=self._buffers.append)
        self.modules: set[str] = set()  # Those that unpickling will import.
        self.has_code = False
        self.fingerprints: script.Fingerprints = {}
        self._largest_global, self._globals = largest_global, dict[int, script.Globals]()
        self._suspects: list[str] = []
        self._singletons: dict[str, script.Singleton] = {}

    def bundle(self, value: object) -> Bundle:
        try:
            self.dump(value)
        except Exception as error:
            if self._suspects:
                names = ", ".join(self._suspects)
                raise pickle.PicklingError(f"{error} (see your script's global {names})") from error
            raise
        return Bundle(self._output.getvalue(), [buffer.raw() for buffer in self._buffers])

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if is_array(value):
            return _reduce_array(value)
        if kind is tensor_class():
            self.modules.add("torch")
            return reduce_tensor(value)
        if kind in foreign.reducers:
            return foreign.reducers[kind](value)
        if kind is MethodType and hasattr(type(value.__self__), "_remoteobj_description"):
            return value.__reduce__()  # A live value's method, which the worker finds by its name.
        if is_connection(value):
            return reduce_connection(value)
        if is_alias(value):
            return reduce_alias(value)
        if kind.__name__ == "_TemporaryFileWrapper":  # Even a failed copy would delete the file.
            raise TypeError("a NamedTemporaryFile cannot be sent; put its name in a variable first")
        if kind is CodeType:  # cloudpickle drops the file name, which tracebacks need.
            return self._checking(
                _code_in_file, (value.co_filename, *self.dispatch_table[CodeType](value))
            )
        if _LAZY_IMPORT and kind is FunctionType and is_sent_by_value(value):
            _resolve_lazy_imports(value)
        recipe = super().reducer_override(value)
        if kind is ModuleType:
            self.modules.add(value.__name__)
        elif not issubclass(kind, (type, FunctionType)):
            return script.reduce_cached(value)
        elif recipe is NotImplemented:
            self.modules.add(str(value.__module__))
        elif kind is FunctionType and script.is_scripts(value):
            make, (code, attributes, *rest), (state, slots), _, _, fill = recipe
            target = self._globals.setdefault(id(attributes), script.Globals(attributes))
            used, slots["__globals__"] = slots["__globals__"] | script.own_name(value), {}
            fingerprints = self._fingerprint(used)
            used |= {name: self._singletons[name] for name in used.keys() & self._singletons}
            filling = fill, (state, slots), target, used, fingerprints
            return make, (code, target, *rest), filling, None, None, _fill_function
        elif issubclass(kind, type) and len(recipe) == 6:
            _complete_classes.add(value)
            make, arguments, state, _, _, fill = recipe
            make, arguments = self._checking(make, arguments)
            if named := script.own_name(value):
                _named_classes.add(value)
                if script.depth and not script.has_workers:
                    return make, arguments  # Enough for the caller to find its own.
            filling = fill, state, script.Globals({}), named, self._fingerprint(named)
            return make, arguments, filling, None, None, _fill_class_once
        return recipe

    def _checking(self, make: Any, arguments: Any) -> tuple[Any, Any]:
        """The recipe for code, or for a class that may hold some."""
        self.has_code = True
        return _make_in_version, (foreign.VERSION, make, arguments)

    def _fingerprint(self, values: dict[str, Any]) -> script.Fingerprints:
        for name in values.keys() - self.fingerprints.keys():
            try:
                self.fingerprints[name] = script.fingerprint(values[name], self._largest_global)
            except script.TooLarge:
                raise
            except Exception:
                self.fingerprints[name] = id(values[name])
                if singleton := script.as_singleton(values[name]):
                    self._singletons[name] = singleton
                else:
                    self._suspects.append(name)
        return {name: self.fingerprints[name] for name in values}


def _make_in_version(version: tuple[int, int], make: Callable[..., Any], arguments: Any) -> Any:
    if version != foreign.VERSION:
        raise TypeError(foreign.code_mismatch(version, foreign.VERSION))
    return make(*arguments)


def _code_in_file(file: str, make: Callable[..., CodeType], arguments: Any) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def _fill_function(function: FunctionType, filling: tuple[Any, ...]) -> None:
    fill, state, *script_globals = filling
    fill(function, state)
    script.use_own_objects(function, script.merge(*script_globals))


def _fill_class_once(cls: type, filling: tuple[Any, ...]) -> None:
    # cloudpickle refills a known class whenever an instance arrives. That would swap the
    # caller's own methods for copies which no longer see the script's globals.
    fill, state, *own_name = filling
    if cls not in _complete_classes:
        fill(cls, state)
        _complete_classes.add(cls)
    script.merge(*own_name)
