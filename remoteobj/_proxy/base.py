"""`BaseProxy`: what sending a command needs of a proxy, without the proxy's public interface.

Proxies and live values lead to each other: a proxy has a stand-in, and a command through that
stand-in may return an object that needs a new proxy. So the modules for `live` know only this base
class, and ask it for new proxies and stand-ins. `interface.py` implements those two requests.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

from remoteobj._host.refs import Kept
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._proxy.holds import Hold, Reference
from remoteobj._proxy.live_arguments import LiveArguments
from remoteobj._proxy.uncollected import UncollectedByThread
from remoteobj._workers.connection import Connection
from remoteobj._workers.group import KeepAlive, WorkerGroup
from remoteobj._workers.options import USUAL, Options
from remoteobj._workers.wait import Operation, block
from remoteobj._workers.worker import Call, Worker


class BaseProxy(Reference, ABC):
    """Sends commands to one object in one worker.

    Its members are for the whole of this folder. They begin with an underscore to keep them out of
    the public interface of `Proxy`.
    """

    # If the object is a generator: the arguments of the call that made it. The generator may change
    # those arguments whenever it is used.
    _suspended_arguments: LiveArguments | None = None

    def __init__(
        self, group: WorkerGroup, keep_alive: KeepAlive, worker: Worker, options: Options = USUAL
    ) -> None:
        self._group = group
        self._keep_alive = keep_alive  # Keeps the workers running for as long as this proxy lives.
        self._worker = worker
        self._options = options
        self._uncollected = UncollectedByThread()

    @abstractmethod
    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs, keep: int = 0) -> Call:
        """Check the path, check that the proxy is open, and send a command.

        If the result, or a part of it, may stay in the worker, then `keep` is from `new_number`.
        """

    @abstractmethod
    def _reduce_to_object(self) -> Any:
        """Return a recipe for pickle, by which the stand-in arrives in its worker as the object."""

    @abstractmethod
    def _new_ref(self, hold: Hold, kept: Kept) -> "BaseProxy":
        """Return a proxy for an object that one of this proxy's commands has left in the worker."""

    @abstractmethod
    def _getting_stand_in(self) -> Operation[Any]:
        """Return the object's stand-in. The first one for each class takes a command."""

    def _restart_if_lost(self) -> None:
        """Replace a dead worker now, if the next command would do so before it is sent."""

    def _connection(self) -> Connection:
        """Return the connection to the process that has the object, with all its replies read."""
        self._worker.catch_up()
        return self._worker.connection

    def _run(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
        """Send a command and wait. Return a copy of its result, or raise its error."""
        call = self._submit(verb, path, args, kwargs)
        block((call,), 1, math.inf)
        if self._uncollected.is_used:
            self._uncollected.pass_over_all()
        if call.error is not None:
            call.raise_once()
        return call.value
