"""The arguments of a `live` call, made to behave as if the object had got the caller's own.

Files and iterators are lent, because using a copy would not move the original on. Everything else
is copied, and what the call changes in a copy is written back: see `_host/changes.py`.
"""

from types import MethodType
from typing import Any

from remoteobj._host.changes import Originals, changeable_objects
from remoteobj._host.copy_rule import ENTER, replace_parts
from remoteobj._host.live import INVENTORY, Inventory
from remoteobj._host.refs import BLOCK_SIZE
from remoteobj._host.verbs import Args, Kwargs
from remoteobj._proxy.kept import Reference, is_live, resolve_locally
from remoteobj._proxy.loans import Loan, is_file
from remoteobj._wire import script
from remoteobj._workers.worker import Worker


class LiveArguments:
    """`args` and `kwargs` are to be sent. `number` is the command's."""

    def __init__(self, worker: Worker, args: Args, kwargs: Kwargs, number: int) -> None:
        values = [*args, *kwargs.values()]
        replaced: dict[int, Any] = {}
        if worker.is_remote:
            replaced = {id(value): Loan(value) for value in values if _is_iterator(value)}
            args, kwargs = replace_parts((args, kwargs), _for_sending, replaced)

        def is_not_copied(value: Any) -> bool:
            return _is_reference(value) or type(replaced.get(id(value))) is Loan

        found = changeable_objects(values, is_not_copied)
        self._originals = [value for value, _ in found]
        self._kinds = [kind for _, kind in found]
        sent = [replaced.get(id(value), value) for value in self._originals]
        if not worker.is_remote:
            if any(map(_is_reference, sent)):
                args, kwargs, sent = resolve_locally(worker, (args, kwargs, sent))
            self._watch_only_copies(sent)
        self._targets = Originals(self._originals, self._kinds)
        self.failure_number = number + BLOCK_SIZE - 1
        self.args = args
        self.kwargs = dict(kwargs)
        self.has_inventory = not all(issubclass(type(each), Reference) for each in self._originals)
        if self.has_inventory:
            script_globals = self._script_globals()
            self.kwargs[INVENTORY] = Inventory(
                sent, self._kinds, script_globals, not worker.is_remote, self.failure_number
            )

    def _watch_only_copies(self, sent: list[Any]) -> None:
        """An object in this process gets the originals, but for containers that held references."""
        for index, original in enumerate(self._originals):
            if sent[index] is original:
                self._kinds[index] = "fixed"

    def _script_globals(self) -> dict[str, int]:
        if "function" not in self._kinds:
            return {}
        index_of = {
            id(value): index
            for index, value in enumerate(self._originals)
            if self._kinds[index] != "fixed"
        }
        names = list(script.namespace().items())
        return {name: index_of[id(value)] for name, value in names if id(value) in index_of}

    def original(self, index: int) -> Any:
        value = self._originals[index]
        return value.value if type(value) is Loan else value

    def write_back(self, changes: list[tuple[int, Any]], command: str) -> None:
        """Raise `TypeError` for a change that cannot be repeated, after repeating the others."""
        refusals = self._targets.write_back(changes)
        if refusals:
            raise TypeError(
                f"{command} ran, and changed {refusals[0]}. Pass lend(value), so that the worker "
                "uses your own object, or build the object in the worker"
            )


def lending_files(value: Any) -> Any:
    """`value`, with a loan in place of each open file in it."""
    return replace_parts(value, _for_sending, {})


def _for_sending(value: Any) -> Any:
    kind = type(value)
    if kind is memoryview and not value.readonly:
        return _WritableMemory(value)
    if issubclass(kind, (tuple, list, dict)):
        return ENTER
    return Loan(value) if is_file(value) else value


def _is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not issubclass(type(value), Reference)


def _is_reference(value: Any) -> bool:
    if type(value) is MethodType:
        return is_live(value.__self__)
    return issubclass(type(value), (Reference, Loan))


class _WritableMemory:
    """Unpickles as a memoryview of a copy. cloudpickle would send bytes, which cannot be filled."""

    def __init__(self, view: memoryview) -> None:
        self._view = view

    def __reduce__(self) -> tuple[Any, ...]:
        view = self._view
        return memoryview.cast, (_MemoryOf(bytearray(view)), view.format, view.shape)


class _MemoryOf:
    def __init__(self, content: bytearray) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return memoryview, (self._content,)
