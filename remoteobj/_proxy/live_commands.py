"""Sends a live value's commands, and turns their replies into values: see `_host/live.py`.

Each object that stays in the worker gets a `Ref`, whose `live` is the object's stand-in.
"""

import asyncio
import math
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from remoteobj._errors import CallTimeout
from remoteobj._host.copy_rule import CONTAINERS, ENTER, replace_parts
from remoteobj._host.live import Itself, Placeholder, Reply, Status
from remoteobj._host.operations import itself
from remoteobj._host.refs import Kept
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._proxy.future import Future
from remoteobj._proxy.kept import Hold, new_number
from remoteobj._proxy.live_arguments import LiveArguments
from remoteobj._proxy.local_awaits import submit_in_thread
from remoteobj._wire.exceptions import add_note
from remoteobj._wire.serialize import ATOMS
from remoteobj._workers import aio
from remoteobj._workers.call import FAILED
from remoteobj._workers.connection import Connection
from remoteobj._workers.options import Options
from remoteobj._workers.wait import Operation, Wait, block, drive
from remoteobj._workers.worker import Call

if TYPE_CHECKING:
    from remoteobj._proxy.interface import Proxy

_RECENT_CLASSES = 32


class Command(NamedTuple):
    """All that is needed in order to open a command's reply."""

    proxy: "Proxy[Any]"
    stand_in: Any  # The live value that it was sent through.
    number: int
    arguments: LiveArguments | None = None

    def hold(self, call: Call, offset: int = 0) -> Hold:
        return Hold(self.proxy._group, self.proxy._keep_alive, call, self.number + offset)

    def hold_on_failure(self, call: Call) -> Hold:
        """The hold on what the worker keeps of the arguments if the command raises."""
        assert self.arguments is not None
        return self.hold(call, self.arguments.failure_number - self.number)

    def release_all(self, call: Call) -> None:
        """For a command whose reply will not be opened."""
        self.hold(call).release()
        if self.arguments:
            self.hold_on_failure(call).release()


def run(stand_in: Any, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
    """Run a command on a live value, and wait for its result."""
    proxy = stand_in._remoteobj_proxy
    number = new_number()
    arguments = proxy._suspended_arguments
    if not _are_atoms(args, kwargs) and path != "__exit__":  # That only gets an exception.
        args, kwargs, arguments = _prepare(proxy, args, kwargs, number)
    call = proxy._submit(verb, path, args, kwargs, number)
    try:
        block((call,), 1, math.inf)
    except BaseException:
        Command(proxy, stand_in, number, arguments).release_all(call)
        raise
    if proxy._uncollected.is_used:
        proxy._uncollected.pass_over_all()
    if call.error is None and type(call.value) is not Reply:
        return call.value
    value, status = drive(opening(Command(proxy, stand_in, number, arguments), call))
    if status == "stopped":
        raise StopIteration if value is None else StopIteration(value)
    return value


async def run_async(stand_in: Any, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
    """`run`, for a command that the worker awaits."""
    proxy = stand_in._remoteobj_proxy
    number = new_number()
    arguments = proxy._suspended_arguments
    if not _are_atoms(args, kwargs) and path != "__aexit__":
        args, kwargs, arguments = _prepare(proxy, args, kwargs, number)
    command = Command(proxy, stand_in, number, arguments)
    submit = partial(proxy._submit, verb, path, args, kwargs, number)
    return await _await_command(command, submit, may_cancel=path != "__aexit__")


def _prepare(
    proxy: "Proxy[Any]", args: Args, kwargs: Kwargs, number: int
) -> tuple[Args, Kwargs, LiveArguments | None]:
    """What to send, and the arguments whose changes the worker will report."""
    own = LiveArguments(proxy._worker, args, kwargs, number)
    return own.args, own.kwargs, own if own.has_inventory else proxy._suspended_arguments


def _are_atoms(args: Args, kwargs: Kwargs) -> bool:
    if kwargs and not ATOMS.issuperset(map(type, kwargs.values())):
        return False
    return ATOMS.issuperset(map(type, args))


async def _await_command(command: Command, submit: Callable[[], Call], may_cancel: bool) -> Any:
    """Cancelling the task cancels the coroutine in the worker, as it would a local one."""
    proxy = command.proxy
    if proxy._worker.is_remote:
        call = submit()
    else:
        call = await submit_in_thread(proxy._worker, submit, may_cancel)
    future: Future[Any] = Future(call, proxy._keep_alive)
    try:
        await aio.block([call], 1, math.inf)
    except BaseException as error:
        if not (may_cancel and isinstance(error, asyncio.CancelledError) and future.cancel()):
            call.abandon()
        command.release_all(call)
        raise
    value, status = await aio.drive(opening(command, call))
    if status == "stopped":
        raise StopAsyncIteration
    return value


async def _await_pending(command: Command, outcome: Hold, path: str) -> Any:
    """Await the coroutine that a plain function has returned in the worker."""
    command = command._replace(number=new_number())
    submit = partial(outcome.submit, "finish", path, (), {}, command.number)
    return await _await_command(command, submit, may_cancel=True)


def opening(command: Command, call: Call) -> Operation[tuple[Any, Status]]:
    """For a call that is done: return its result, or raise its error."""
    if call.error is not None:
        yield from _raising(command, call)
    # Each hold refers to the call, which must not keep the result's copied parts alive.
    reply = call.value
    call.value = None
    if type(reply) is not Reply:
        return reply, "returned"
    _forget_methods(type(command.stand_in), reply.hidden_methods)
    if reply.status == "pending":
        return _await_pending(command, command.hold(call), call.path), "returned"
    try:
        holds = [command.hold(call, 1 + index) for index in range(len(reply.kept))]
    except BaseException:
        command.hold(call).release()
        raise
    assert call.connection is not None
    registry = registry_of(call.connection)
    if command.stand_in is not None and command.proxy._remoteobj_hold() is None:
        registry.add(reply.target_identity, command.proxy)
    stand_ins = []
    for hold, kept in zip(holds, reply.kept, strict=True):
        stand_ins.append((yield from _stand_in_for(command.proxy, registry, hold, kept)))

    def fill_in(part: Any) -> Any:
        if type(part) is Placeholder:
            if part.source == "kept":
                return stand_ins[part.position]
            assert command.arguments is not None
            return command.arguments.original(part.position)
        if part is Itself:
            return command.stand_in
        return ENTER if type(part) in CONTAINERS else part

    value, changes = replace_parts((reply.value, reply.changes), fill_in, {})
    if reply.status == "suspended" and stand_ins and value is stand_ins[0]:
        value._remoteobj_proxy._suspended_arguments = command.arguments
    if command.arguments:
        command.arguments.write_back(changes, str(call))
    return value, reply.status


def _raising(command: Command, call: Call) -> Operation[None]:
    """Raise the call's error, once the caller has the changes that were made before that."""
    error = call.error
    assert error is not None
    call.mark_read()
    # Its traceback leads back here, and that cycle would keep live values from being freed.
    call.error = None
    try:
        # After a time limit the worker may still be busy.
        if command.arguments and call.state is FAILED and not isinstance(error, CallTimeout):
            try:
                yield from _fetching_changes(command, command.hold_on_failure(call), call.path)
            except TypeError as refusal:
                add_note(error, str(refusal))
        raise error
    finally:
        if call.state is not FAILED or isinstance(error, CallTimeout):
            command.release_all(call)
        del error


def _fetching_changes(command: Command, outcome: Hold, path: str) -> Operation[None]:
    command = command._replace(number=new_number())
    call = outcome.submit("finish", path, (), {}, command.number)
    yield Wait([call])
    call.mark_read()
    if call.error is None:  # Otherwise the command had failed before it could change anything.
        yield from opening(command, call)


def _stand_in_for(
    source: "Proxy[Any]", registry: "Registry", hold: Hold, kept: Kept
) -> Operation[Any]:
    with hold.worker.mutex.lock:  # Two threads may be opening replies that hold one object.
        proxy = registry.find(kept.identity, hold.options)
        if proxy is None:
            proxy = source._new_ref(hold, kept)
            registry.add(kept.identity, proxy)
        else:
            hold.release()
    if proxy._live_class is None:
        yield from proxy._learning_class()
    stand_in = proxy.live
    _forget_methods(type(stand_in), kept.hidden_methods)
    description = stand_in._remoteobj_description
    if description.is_enum and description.local_class():
        # A worker in another Python cannot know that we have the class, and `is` needs our member.
        call = proxy._submit("apply", "deepcopy", (itself,), {})
        yield Wait([call])
        return call.collect()
    return stand_in


def _forget_methods(live_class: Any, names: tuple[str, ...]) -> None:
    """An attribute hides each of these methods, so from now on the worker is asked for it."""
    for name in names:
        live_class._remoteobj_forget_method(name)


class Registry:
    """The stand-ins and their classes, for the objects of one process."""

    def __init__(self) -> None:
        # Proxies with other time limits need stand-ins of their own, so the key has the options.
        self._proxies: dict[tuple[int, Options], weakref.ref[Proxy[Any]]] = {}
        self._classes: dict[object, weakref.ref[type]] = {}
        # Learning a class takes a command, so some outlive their last instance.
        self._recent_classes: deque[type] = deque(maxlen=_RECENT_CLASSES)

    def find(self, identity: int, options: Options) -> "Proxy[Any] | None":
        reference = self._proxies.get((identity, options))
        return None if reference is None else reference()

    def add(self, identity: int, proxy: "Proxy[Any]") -> None:
        key = identity, proxy._options
        self._proxies[key] = _removing_reference(self._proxies, key, proxy)

    def find_class(self, key: object) -> type | None:
        reference = self._classes.get(key)
        return None if reference is None else reference()

    def add_class(self, key: object, live_class: type) -> None:
        self._classes[key] = _removing_reference(self._classes, key, live_class)
        self._recent_classes.append(live_class)


def _removing_reference(table: dict[Any, Any], key: object, value: Any) -> weakref.ref[Any]:
    """Unlike a `WeakValueDictionary`'s, its callback runs no Python code to swallow a Ctrl-C."""
    return weakref.ref(value, partial(table.pop, key))


def registry_of(connection: Connection) -> Registry:
    if connection.live_registry is None:
        connection.live_registry = Registry()
    return connection.live_registry  # type: ignore[no-any-return]
