"""Sends a stand-in's commands, and turns their replies into values.

The worker's end is `_host/live.py`. It replies with a plain copy of the result if it can, and then
there is nothing more to do. Otherwise it sends a `Reply`, which `opening_reply` *opens*:

1. Each object that has stayed in the worker gets a `Hold`, a proxy and a stand-in.
2. Each placeholder in the result is replaced by such a stand-in, or by the caller's own argument.
3. The changes that the call has made to copies of its arguments are written to the originals.

A second command, with the verb "finish", follows in two cases. It awaits a coroutine that a plain
function has returned, or it fetches the changes that a call had made before it raised.
"""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from remoteobj._errors import CallTimeout
from remoteobj._host.copy_rule import CONTAINERS, ENTER, replace_parts
from remoteobj._host.live import Itself, Placeholder, Reply, Status
from remoteobj._host.operations import itself
from remoteobj._host.refs import Kept
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._proxy.base import BaseProxy
from remoteobj._proxy.future import Future
from remoteobj._proxy.holds import Hold, new_number
from remoteobj._proxy.live_arguments import LiveArguments
from remoteobj._proxy.live_registry import Registry, registry_of
from remoteobj._proxy.local_awaits import submit_in_thread
from remoteobj._proxy.sending import send_to_kept
from remoteobj._wire.exceptions import add_note
from remoteobj._wire.serialize import ATOMS
from remoteobj._workers import aio
from remoteobj._workers.call import FAILED
from remoteobj._workers.wait import Operation, Wait, block, drive
from remoteobj._workers.worker import Call


class LiveCommand(NamedTuple):
    """What must be remembered of a command in order to open its reply."""

    proxy: BaseProxy
    stand_in: Any  # The stand-in that it was sent through. A stream's command has `None`.
    number: int  # The first of the command's numbers: see `_host/refs.py`.
    arguments: LiveArguments | None = None  # Those whose changes the worker reports, if any.

    def hold(self, call: Call, offset: int = 0) -> Hold:
        """Return a hold on the object that has one of the command's numbers."""
        return Hold(self.proxy._group, self.proxy._keep_alive, call, self.number + offset)

    def hold_on_failure(self, call: Call) -> Hold:
        """Return a hold on what the worker keeps of the arguments if the command raises."""
        assert self.arguments is not None
        return self.hold(call, self.arguments.failure_number - self.number)

    def release_all(self, call: Call) -> None:
        """Release whatever the command leaves in the worker, because nobody will open its reply."""
        self.hold(call).release()
        if self.arguments:
            self.hold_on_failure(call).release()


# Sending.


def run(stand_in: Any, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
    """Run a command on a stand-in's object, and wait for its result."""
    # Hot path: a call with simple arguments and a copied result builds no `LiveCommand`.
    proxy = stand_in._remoteobj_proxy
    number = new_number()
    arguments = proxy._suspended_arguments
    # The argument of `__exit__` is only an exception, whose changes need no writing back.
    if not _are_atoms(args, kwargs) and path != "__exit__":
        args, kwargs, arguments = _prepare(proxy, args, kwargs, number)
    call = proxy._submit(verb, path, args, kwargs, number)
    try:
        block((call,), 1, math.inf)
    except BaseException:
        LiveCommand(proxy, stand_in, number, arguments).release_all(call)
        raise
    if proxy._uncollected.is_used:
        proxy._uncollected.pass_over_all()
    if call.error is None and type(call.value) is not Reply:
        return call.value

    command = LiveCommand(proxy, stand_in, number, arguments)
    value, status = drive(opening_reply(command, call))
    if status != "stopped":
        return value
    if value is None:
        raise StopIteration
    raise StopIteration(value)


def operate(stand_in: Any, name: str, *args: Any) -> Any:
    """Run one of the worker's `OPERATIONS`, such as `__len__`, on a stand-in's object."""
    return run(stand_in, "operate", name, args, {})


async def run_async(stand_in: Any, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
    """Do the same as `run`, for a command whose coroutine the worker awaits."""
    proxy = stand_in._remoteobj_proxy
    number = new_number()
    arguments = proxy._suspended_arguments
    is_exit = path == "__aexit__"
    if not _are_atoms(args, kwargs) and not is_exit:
        args, kwargs, arguments = _prepare(proxy, args, kwargs, number)
    command = LiveCommand(proxy, stand_in, number, arguments)
    submit = partial(proxy._submit, verb, path, args, kwargs, number)
    # The object must get to clean up after an `async with`, even if the task is being cancelled.
    return await _await_command(command, submit, may_cancel=not is_exit)


def _are_atoms(args: Args, kwargs: Kwargs) -> bool:
    """Return whether all arguments are numbers, strings and the like, which cannot change."""
    # Hot path: `map` runs no Python code for each argument.
    if kwargs and not ATOMS.issuperset(map(type, kwargs.values())):
        return False
    return ATOMS.issuperset(map(type, args))


def _prepare(
    proxy: BaseProxy, args: Args, kwargs: Kwargs, number: int
) -> tuple[Args, Kwargs, LiveArguments | None]:
    """Return the `args` and `kwargs` to send, and the arguments that the worker will watch."""
    prepared = LiveArguments(proxy._worker, args, kwargs, number)
    if prepared.has_inventory:
        return prepared.args, prepared.kwargs, prepared
    return prepared.args, prepared.kwargs, proxy._suspended_arguments


async def _await_command(command: LiveCommand, submit: Callable[[], Call], may_cancel: bool) -> Any:
    """Send a command with `submit`, and await its result.

    With `may_cancel`, cancelling the task also cancels the coroutine in the worker, as it would
    cancel a local coroutine.
    """
    proxy = command.proxy
    if proxy._worker.is_remote:
        call = submit()
    else:
        call = await submit_in_thread(proxy._worker, submit, may_cancel)
    future: Future[Any] = Future(
        call, proxy._keep_alive
    )  # `close` waits for a call that has a future.
    try:
        await aio.block([call], 1, math.inf)
    except BaseException as error:
        was_cancelled = False
        if may_cancel and isinstance(error, asyncio.CancelledError):
            was_cancelled = future.cancel()
        if not was_cancelled:
            call.abandon()
        command.release_all(call)
        raise
    value, status = await aio.drive(opening_reply(command, call))
    if status == "stopped":
        raise StopAsyncIteration
    return value


async def _await_pending(command: LiveCommand, outcome: Hold, path: str) -> Any:
    """Await the coroutine that a plain function has returned in the worker."""
    command = command._replace(number=new_number())
    submit = partial(send_to_kept, outcome, "finish", path, (), {}, command.number)
    return await _await_command(command, submit, may_cancel=True)


# Opening replies.


def opening_reply(command: LiveCommand, call: Call) -> Operation[tuple[Any, Status]]:
    """Return the result and the status of a call that is done, or raise its error."""
    if call.error is not None:
        yield from _raising(command, call)
    reply = call.value
    call.value = None  # Each hold refers to the call, and would keep the copied parts alive.
    if type(reply) is not Reply:
        return reply, "returned"
    if command.stand_in is not None:
        forget_methods(type(command.stand_in), reply.hidden_methods)
    if reply.status == "pending":
        coroutine = _await_pending(command, command.hold(call), call.path)
        return coroutine, "returned"

    # Ctrl-C: each kept object gets its hold before anything else is done, or else all are released
    # together. After that, an interrupt just drops the holds, which releases their objects.
    try:
        holds = [command.hold(call, 1 + index) for index in range(len(reply.kept))]
    except BaseException:
        command.hold(call).release()
        raise

    assert call.connection is not None
    registry = registry_of(call.connection)
    if command.stand_in is not None and command.proxy._remoteobj_hold() is None:
        # The worker's own object was never kept, so only now is its identity known. It may come
        # back in a later result, and must then get the stand-in that it has already.
        registry.add_proxy(reply.target_identity, command.proxy)
    stand_ins = []
    for hold, kept in zip(holds, reply.kept, strict=True):
        stand_in = yield from _stand_in_for(command.proxy, registry, hold, kept)
        stand_ins.append(stand_in)

    value, changes = _fill_placeholders(command, reply, stand_ins)
    if reply.status == "suspended" and stand_ins and value is stand_ins[0]:
        value._remoteobj_proxy._suspended_arguments = command.arguments
    if command.arguments:
        command.arguments.write_back(changes, str(call))
    return value, reply.status


def _fill_placeholders(command: LiveCommand, reply: Reply, stand_ins: list[Any]) -> Any:
    """Return the reply's value and its changes, with each placeholder replaced."""

    def fill_in(part: Any) -> Any:
        if type(part) is Placeholder:
            if part.source == "kept":
                return stand_ins[part.position]
            assert command.arguments is not None
            return command.arguments.original(part.position)
        if part is Itself:
            return command.stand_in
        if type(part) in CONTAINERS:
            return ENTER
        return part

    return replace_parts((reply.value, reply.changes), fill_in, {})


def _stand_in_for(source: BaseProxy, registry: Registry, hold: Hold, kept: Kept) -> Operation[Any]:
    """Return the one stand-in of a kept object, or the local member if the object is an enum's."""
    with hold.worker.mutex.lock:  # Two threads may be opening replies that have the same object.
        proxy = registry.find_proxy(kept.identity, hold.options)
        if proxy is None:
            proxy = source._new_ref(hold, kept)
            registry.add_proxy(kept.identity, proxy)
        else:
            hold.release()  # The earlier proxy keeps the object already.
    stand_in = yield from proxy._getting_stand_in()
    forget_methods(type(stand_in), kept.hidden_methods)
    description = stand_in._remoteobj_description
    if description.is_enum and description.local_class():
        # A worker in another Python cannot know that we have the class, and `is` needs our member.
        call = proxy._submit("apply", "deepcopy", (itself,), {})
        yield Wait([call])
        return call.collect()
    return stand_in


def forget_methods(live_class: Any, names: tuple[str, ...]) -> None:
    """Remove methods from a stand-in class, because an attribute of the real object hides them.

    From then on `Live.__getattr__` asks the worker for those names, which is right for any object.
    """
    for name in names:
        if name in live_class._remoteobj_description.methods and name in vars(live_class):
            delattr(live_class, name)


def _raising(command: LiveCommand, call: Call) -> Operation[None]:
    """Raise the call's error, after writing back the changes that the call had made until then."""
    error = call.error
    assert error is not None
    # Otherwise the command was cancelled or lost, or passed a time limit and may still be running.
    has_raised = call.state is FAILED and not isinstance(error, CallTimeout)
    call.mark_read()
    # The error's traceback leads to this frame. So neither the call nor a variable may go on
    # referring to the error: that cycle would keep live values from being freed.
    call.error = None
    try:
        if command.arguments and has_raised:
            try:
                yield from _fetching_changes(command, command.hold_on_failure(call), call.path)
            except TypeError as refusal:
                add_note(error, str(refusal))
        raise error
    finally:
        if not has_raised:
            command.release_all(call)
        del error


def _fetching_changes(command: LiveCommand, outcome: Hold, path: str) -> Operation[None]:
    """Ask for the changes that a failed call has made to its arguments, and write them back."""
    command = command._replace(number=new_number())
    call = send_to_kept(outcome, "finish", path, (), {}, command.number)
    yield Wait([call])
    call.mark_read()
    if call.error is None:  # Otherwise the call had failed before it could change anything.
        yield from opening_reply(command, call)
