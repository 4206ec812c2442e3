"""The special methods by which operators, `with`, `for` and `await` work on a stand-in.

Most of them just send their own name, and the worker runs that operation: see
`_host/operations.py`. The methods for `with` and `for` also keep a `Block` open, so that the block
cannot go on with a new object after a restart: see `blocks.py`.
"""

import sys
import weakref
from collections.abc import Callable, Generator, Iterator, MutableSequence, MutableSet
from contextlib import contextmanager
from typing import Any

from remoteobj._host.describing import Description
from remoteobj._host.operations import BINARY_OPERATORS, OPERATIONS
from remoteobj._proxy.asking_code import current_use
from remoteobj._proxy.blocks import Block, begin_block, broken_block_error, open_blocks
from remoteobj._proxy.live import Live, make_stand_in
from remoteobj._proxy.live_commands import operate, run, run_async
from remoteobj._wire.exceptions import RaisingFailure

_SpecialMethod = Callable[..., Any]

# An object can lack each of these special methods, and still support the operation through the
# other method that is named here. For example, `for` can go through `__getitem__`.
_IMPLIED_BY = {
    "__iter__": "__getitem__",
    "__reversed__": "__getitem__",
    "__radd__": "__add__",
}
_DEFINED_BY_LIVE = "__repr__", "__copy__", "__bool__"  # These work on any object.


def members_for(description: Description) -> dict[str, Any]:
    """Return the special methods that a stand-in needs for the described class."""
    names = description.special_names
    members: dict[str, Any] = {"__hash__": None}  # Unhashable, unless the class has a hash.
    for name in names & _SPECIAL_METHODS.keys():
        members[name] = _SPECIAL_METHODS[name]
    for name, implied_by in _IMPLIED_BY.items():
        if implied_by in names:
            members[name] = _SPECIAL_METHODS[name]
    return members


# Operators.


def _forwarding_method(name: str) -> _SpecialMethod:
    """Return a special method that only has the worker run the operation `name`."""

    def method(self: Live, /, *args: Any) -> Any:
        return run(self, "operate", name, args, {})  # Hot path: `operate` would be one more call.

    return method


def _reflected_method(operator_name: str) -> _SpecialMethod:
    """Return a method such as `__radd__`, for a stand-in on the right of an operator.

    Python calls that method for `local_list + stand_in`, and also for `local_list += stand_in`,
    which must change the list. The same goes for a local set.
    """

    def method(self: Live, other: Any) -> Any:
        if issubclass(type(other), (MutableSequence, MutableSet)):
            use = current_use(sys._getframe(1))
            if use == "in-place operator":
                return operate(self, f"__ri{operator_name}__", other)
            if use != "operator":  # It could be either, so leave it to the local container.
                return NotImplemented
        return operate(self, f"__r{operator_name}__", other)

    return method


def _await(self: Live) -> Generator[Any, None, Any]:
    return run_async(self, "operate", "__await__", (), {}).__await__()


# `with` blocks.


def _begin_block(stand_in: Live, is_loop: bool) -> Block:
    """Call this before the command that enters the block, so that no restart comes in between."""
    proxy = stand_in._remoteobj_proxy
    proxy._restart_if_lost()
    return begin_block(proxy._worker, proxy._connection(), is_loop)


@contextmanager
def _entering(stand_in: Live) -> Iterator[None]:
    """Begin a `with` block, which stays open only if the command that enters it succeeds."""
    block = _begin_block(stand_in, is_loop=False)
    try:
        yield
    except BaseException:
        block.close()
        raise
    stand_in._remoteobj_blocks.append(block)


def _enter(self: Live) -> Any:
    with _entering(self):
        return operate(self, "__enter__")


async def _async_enter(self: Live) -> Any:
    with _entering(self):
        return await run_async(self, "operate", "__aenter__", (), {})


def _end_with_block(stand_in: Live, error: BaseException | None) -> bool:
    """Close the innermost `with` block, and return whether the object that began it still lives.

    If the object was replaced, raise `ClosedError`, unless `error` is leaving the block already.
    """
    blocks = stand_in._remoteobj_blocks
    if not blocks:
        return True
    # Several threads or tasks may be in a block over one object. Prefer a block of our own.
    own_blocks = [block for block in blocks if block in open_blocks.get()]
    block = (own_blocks or blocks)[-1]
    blocks.remove(block)
    block.close()
    stand_in._remoteobj_proxy._restart_if_lost()
    if block.is_broken() and error is None:
        raise broken_block_error("with")
    return not block.is_broken()


def _exit(self: Live, kind: object, error: BaseException | None, trace: object) -> bool:
    if not _end_with_block(self, error):
        return False
    failure = None if error is None else RaisingFailure(error)
    was_handled = operate(self, "__exit__", failure)
    return bool(was_handled) and isinstance(error, Exception)  # Never swallow a Ctrl-C.


async def _async_exit(self: Live, kind: object, error: BaseException | None, trace: object) -> bool:
    if not _end_with_block(self, error):
        return False
    failure = None if error is None else RaisingFailure(error)
    was_handled = await run_async(self, "operate", "__aexit__", (failure,), {})
    return bool(was_handled) and isinstance(error, Exception)  # Never swallow a cancel.


# `for` blocks.


def _loop_method(name: str) -> _SpecialMethod:
    """Return `__iter__` or `__aiter__`. The loop's block ends with its iterator."""

    def method(self: Live) -> Any:
        if self._remoteobj_loop:  # This stand-in is a loop's iterator already.
            return self
        block = _begin_block(self, is_loop=True)
        try:
            iterator = operate(self, name)
        except BaseException:
            block.close()
            raise
        # After a `break`, the only sign that the loop is over is that Python drops its iterator.
        # The user may still have the iterator's usual stand-in, so the loop gets a second one.
        loop_iterator = make_stand_in(type(iterator), iterator._remoteobj_proxy, block)
        finalizer = weakref.finalize(loop_iterator, setattr, block, "is_open", False)
        finalizer.atexit = False
        return loop_iterator

    return method


@contextmanager
def _ending_loop_on_error(iterator: Live) -> Iterator[None]:
    """Close the iterator's `for` block after any exception, which includes `StopIteration`."""
    try:
        yield
    except BaseException:
        if iterator._remoteobj_loop:
            iterator._remoteobj_loop.close()
        raise


def _next(self: Live) -> Any:
    with _ending_loop_on_error(self):
        return operate(self, "__next__")


async def _async_next(self: Live) -> Any:
    with _ending_loop_on_error(self):
        return await run_async(self, "operate", "__anext__", (), {})


def _all_special_methods() -> dict[str, _SpecialMethod]:
    methods = {name: _forwarding_method(name) for name in OPERATIONS}
    for name in _DEFINED_BY_LIVE:
        del methods[name]
    for name in BINARY_OPERATORS:
        methods[f"__r{name}__"] = _reflected_method(name)
    methods |= {
        "__await__": _await,
        "__enter__": _enter,
        "__aenter__": _async_enter,
        "__exit__": _exit,
        "__aexit__": _async_exit,
        "__iter__": _loop_method("__iter__"),
        "__aiter__": _loop_method("__aiter__"),
        "__next__": _next,
        "__anext__": _async_next,
    }
    return methods


_SPECIAL_METHODS = _all_special_methods()
