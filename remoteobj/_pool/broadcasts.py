"""What a pool remembers of its broadcasts, so that a new replica gets each of them exactly once.

A broadcast is one call for each replica. It is *under way* until all those calls are done. If it
has succeeded in any replica, it then becomes a setting, which every new replica gets as it starts.

A replica may be rebuilt while a broadcast is under way. If the call for that replica is still
waiting, it will reach the new object by itself. If that call has ended with the former object, the
new object gets the broadcast along with the settings.
"""

import math
from collections import deque
from typing import NamedTuple

from remoteobj._host.verbs import Args, Kwargs, repeat_broadcast
from remoteobj._proxy.loans import collecting_loans
from remoteobj._wire.serialize import PICKLING_ERRORS, Sealed, dumps, seal, serialization_error
from remoteobj._workers.call import DONE, LOST
from remoteobj._workers.settings import Settings, size_of, topic_of_call
from remoteobj._workers.worker import Call, Worker


class Broadcast(NamedTuple):
    """A broadcast as a `Setting`: see `_workers/settings.py`."""

    command: Sealed  # The path, and the positional and keyword arguments.
    topic: str
    size: int

    @classmethod
    def of(cls, path: str, args: Args, kwargs: Kwargs) -> "Broadcast | None":
        """Copy a command. Return `None` if it has a loan, which ends and cannot be repeated."""
        try:
            with collecting_loans() as loans:
                command = seal(dumps((path, args, kwargs)))
        except PICKLING_ERRORS as error:
            raise serialization_error(f"pickle the arguments of {path}()", error) from error
        if loans:
            return None
        return cls(command, topic_of_call(path, (args, kwargs)), size_of(command))


class _UnderWay(NamedTuple):
    broadcast: Broadcast
    calls: list[Call]  # One for each replica.

    def is_done(self) -> bool:
        return all(call.done for call in self.calls)

    def has_succeeded(self) -> bool:
        return any(call.state is DONE for call in self.calls)

    def is_missed_by(self, worker: Worker) -> bool:
        """Return whether a new object in `worker` needs the broadcast, and no call brings it."""
        (workers_call,) = [call for call in self.calls if call.worker is worker]
        may_yet_succeed = workers_call.state is LOST and not self.is_done()
        return workers_call.done and (self.has_succeeded() or may_yet_succeed)


class Broadcasts:
    """The broadcasts of one pool. Use it under the pool's lock.

    The workers refer to this, so it must not refer to the pool, or that would never be garbage.
    """

    def __init__(self, timeout: float | None) -> None:
        self.settings = Settings[Broadcast]()
        self._under_way: deque[_UnderWay] = deque()
        self._timeout = timeout or math.inf

    def begin(self, broadcast: Broadcast, calls: list[Call]) -> None:
        """Record a broadcast whose calls are about to be sent."""
        self.settle()
        self._under_way.append(_UnderWay(broadcast, calls))

    def settle(self) -> None:
        """Make settings of the broadcasts that are done, in the order in which they were sent."""
        while self._under_way and self._under_way[0].is_done():
            if self._under_way[0].has_succeeded():
                self.settings.add(self._under_way[0].broadcast)
            self._under_way.popleft()  # Ctrl-C: this comes last. Adding twice is harmless.

    def prepare(self, setup: Call) -> None:
        """Fill in the "setup" call of a new replica. Each broadcast adds to its time limit."""
        self.settle()
        missed = [each.broadcast for each in self._under_way if each.is_missed_by(setup.worker)]
        broadcasts = self.settings.commands() + missed
        setup.arguments = tuple((repeat_broadcast, each.command) for each in broadcasts), {}
        setup.time_limit = self._timeout * max(1, len(broadcasts))
