"""Makes the arguments of a `live` call behave as if the object had got the caller's own.

Files and iterators are lent, because using a copy would not move the original on. Everything else
is copied, and what the call changes in a copy is written back: see `_host/changes.py`. For that,
the changeable objects in the arguments are listed in an `Inventory`, which is sent along. The reply
names an object by its index in that list.
"""

from types import MethodType
from typing import Any

from remoteobj._host.changes import Originals, changeable_objects
from remoteobj._host.copy_rule import ENTER, replace_parts
from remoteobj._host.live import INVENTORY, Inventory
from remoteobj._host.refs import NUMBERS_PER_COMMAND
from remoteobj._host.verbs import Args, Kwargs
from remoteobj._proxy.holds import Reference, is_live
from remoteobj._proxy.loans import Loan, is_file
from remoteobj._proxy.local_arguments import resolve_locally
from remoteobj._wire import script
from remoteobj._workers.worker import Worker


class LiveArguments:
    """The arguments of the command that has this `number`, from sending until writing back.

    Attributes:
        args: The positional arguments to send.
        kwargs: The keyword arguments to send, which include the inventory if there is one.
        has_inventory: Whether the arguments have anything for the worker to watch.
        failure_number: If the call raises, the worker keeps its changes under this number.
    """

    def __init__(self, worker: Worker, args: Args, kwargs: Kwargs, number: int) -> None:
        values = [*args, *kwargs.values()]
        replacements: dict[int, Any] = {}  # By the id of an original: what is sent in its place.
        if worker.is_remote:
            replacements = {id(value): Loan(value) for value in values if _is_iterator(value)}
            args, kwargs = replace_parts((args, kwargs), _for_sending, replacements)

        def is_not_copied(value: Any) -> bool:
            return _is_reference(value) or type(replacements.get(id(value))) is Loan

        found = changeable_objects(values, is_not_copied)
        # These three lists have an entry for each changeable object.
        self._originals = [value for value, _ in found]
        self._kinds = [kind for _, kind in found]  # The kind "fixed" means that it is not watched.
        sent = [replacements.get(id(value), value) for value in self._originals]

        if not worker.is_remote:
            if any(_is_reference(value) for value in sent):
                args, kwargs, sent = resolve_locally(worker, (args, kwargs, sent))
            self._watch_only_copies(sent)
        self._write_back_to = Originals(self._originals, self._kinds)

        self.failure_number = number + NUMBERS_PER_COMMAND - 1  # The last of the command's numbers.
        self.args = args
        self.kwargs = dict(kwargs)
        self.has_inventory = not all(issubclass(type(each), Reference) for each in self._originals)
        if self.has_inventory:
            self.kwargs[INVENTORY] = Inventory(
                objects=sent,
                kinds=self._kinds,
                script_globals=self._script_globals(),
                are_originals=not worker.is_remote,
                number=self.failure_number,
            )

    def _watch_only_copies(self, sent: list[Any]) -> None:
        """For an object in this process: do not watch the originals that it gets.

        Only a container that had references in it is copied for such an object.
        """
        for index, original in enumerate(self._originals):
            if sent[index] is original:
                self._kinds[index] = "fixed"

    def _script_globals(self) -> dict[str, int]:
        """Return the index of each watched object that is a global of the script, by its name.

        This matters only if a function is sent, because a function takes its globals along.
        """
        if "function" not in self._kinds:
            return {}
        index_of = {
            id(value): index
            for index, value in enumerate(self._originals)
            if self._kinds[index] != "fixed"
        }
        variables = list(script.namespace().items())  # A copy: another thread may add a global.
        return {name: index_of[id(value)] for name, value in variables if id(value) in index_of}

    def original(self, index: int) -> Any:
        """Return the caller's own object that has this index in the inventory."""
        value = self._originals[index]
        if type(value) is Loan:
            return value.value
        return value

    def write_back(self, changes: list[tuple[int, Any]], command: str) -> None:
        """Repeat the call's changes on the originals.

        If a change cannot be repeated, repeat the others and then raise `TypeError`.
        """
        refusals = self._write_back_to.write_back(changes)
        if refusals:
            raise TypeError(
                f"{command} ran, and changed {refusals[0]}. Pass lend(value), so that the worker "
                "uses your own object, or build the object in the worker"
            )


def lend_files_in(value: Any) -> Any:
    """Return `value`, with a loan in place of each open file in it."""
    return replace_parts(value, _for_sending, {})


def _for_sending(value: Any) -> Any:
    """For `replace_parts`: return what to send in place of `value`."""
    cls = type(value)
    if cls is memoryview and not value.readonly:
        return _WritableMemory(value)
    if issubclass(cls, (tuple, list, dict)):
        return ENTER
    if is_file(value):
        return Loan(value)
    return value


def _is_iterator(value: Any) -> bool:
    """Return whether `value` is an iterator whose position is in this process."""
    return hasattr(type(value), "__next__") and not issubclass(type(value), Reference)


def _is_reference(value: Any) -> bool:
    """Return whether `value` travels as a reference to some object, and not as a copy."""
    if type(value) is MethodType:
        return is_live(value.__self__)
    return issubclass(type(value), (Reference, Loan))


class _WritableMemory:
    """Unpickles as a writable memoryview of a copy, with the format and shape of the original.

    cloudpickle would send a memoryview as bytes, which a call such as `readinto` cannot fill.
    """

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory

    def __reduce__(self) -> tuple[Any, ...]:
        flat = _FlatMemory(bytearray(self._memory))
        return memoryview.cast, (flat, self._memory.format, self._memory.shape)


class _FlatMemory:
    """Unpickles as a memoryview of the bytes in `content`."""

    def __init__(self, content: bytearray) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return memoryview, (self._content,)
