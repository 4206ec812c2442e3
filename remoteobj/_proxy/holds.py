"""`Hold`: the caller's claim on an object that is kept in a worker.

The worker keeps each such object under a number: see `_host/refs.py`. In the caller, each `Ref` and
each `Stream` has a hold, which knows that number. When the hold is released or becomes garbage, its
`DroppedRef` joins a queue. The worker hears of that with its next command, and drops the object.
Nothing is sent at once, because garbage can be collected in the middle of another message.
"""

import itertools
import weakref
from typing import Any

from remoteobj._errors import ClosedError
from remoteobj._host.refs import NUMBERS_PER_COMMAND
from remoteobj._host.running import resolve
from remoteobj._workers.connection import Connection
from remoteobj._workers.group import KeepAlive, Unique, WorkerGroup
from remoteobj._workers.worker import Call, DroppedRef

# Returns the first of the numbers under which a new command may keep objects.
new_number = itertools.count(NUMBERS_PER_COMMAND, NUMBERS_PER_COMMAND).__next__

# While this is empty, nobody need search arguments for references.
living_holds: "weakref.WeakSet[Hold]" = weakref.WeakSet()


class Hold:
    """Keeps one object alive in its worker, until this is released or becomes garbage.

    `keeping_call` is the call that leaves the object in the worker, under `number`. That call need
    not be done yet, and may fail.
    """

    def __init__(
        self, group: WorkerGroup, keep_alive: KeepAlive, keeping_call: Call, number: int
    ) -> None:
        self.group = group
        self.keep_alive = keep_alive
        self.worker = keeping_call.worker
        self.options = keeping_call.options  # Commands to the object inherit these limits.
        self.number = number
        self.is_released = False
        self._keeping_call = keeping_call
        # Ctrl-C: no call may come between the next two lines, or a `DroppedRef` that has no number
        # could be queued. Its callback is a built-in method, which cannot swallow an interrupt.
        self._dropped = DroppedRef(self, self.worker.dropped.append)
        self._dropped.number = number
        self.worker.referenced.add(self._dropped)  # It must outlive this hold to be called back.
        living_holds.add(self)

    @property
    def connection(self) -> Connection:
        """The connection to the process that has the object, or that will have it."""
        call = self._keeping_call
        if call.done and call.connection:
            return call.connection
        return self.worker.connection

    def check(self) -> None:
        """Raise `ClosedError` unless a new command would reach the object."""
        self.group.check_open()
        if self.is_released:
            raise ClosedError("this reference is closed; make a new one")
        if self.is_replaced():
            raise ClosedError("this reference ended when its worker was restarted; make a new one")

    def is_replaced(self) -> bool:
        """Return whether a new command would reach a process that does not have the object."""
        connection = self.connection
        worker = self.worker
        if worker.queue:  # An object that is not kept yet may be kept by the next process.
            return self._keeping_call.done and worker.is_leaving(connection)
        if connection is not worker.connection or connection.ending:
            return True
        # A dead process that is not replaced gives the command a `WorkerDied`, which says more.
        return bool(connection.exit and worker.max_restarts)

    def release(self) -> None:
        """Give the object up. The worker hears of that with its next command."""
        self.is_released = True
        self.worker.dropped.append(self._dropped)


class Reference(Unique):
    """The base class of proxies and stand-ins.

    If a reference has a hold, and is an argument of a command to its own worker, then it arrives
    there as the object itself. It cannot be copied. The names of these methods are long, so that on
    a stand-in they hide no attribute of the real object.
    """

    __slots__ = ()

    def _remoteobj_hold(self) -> Hold | None:
        """Return the hold, if the object is a kept one and not the worker's own."""
        return None

    def _remoteobj_owner(self) -> Any:
        """For a stand-in, return its proxy. For a proxy, return `None`."""
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        hold = self._remoteobj_hold()
        if hold is None:
            return super().__reduce_ex__(protocol)  # Raises `TypeError`.
        hold.check()
        return resolve, (hold.number,)

    # Without these two, `copy` would use the recipe above. They raise the `TypeError` of `Unique`.

    def __copy__(self) -> Any:
        return super().__reduce_ex__(None)

    def __deepcopy__(self, memo: Any) -> Any:
        return super().__reduce_ex__(None)


def is_live(value: Any) -> bool:
    """Return whether `value` is a stand-in for an object in a worker."""
    # Not `isinstance`, which reads `__class__`: a stand-in answers that for its real object.
    return issubclass(type(value), Reference) and value._remoteobj_owner() is not None
