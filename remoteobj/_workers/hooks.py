"""How logs and loans plug into the core, which imports neither.

Whoever makes a `WorkerGroup` passes it `WORKER_HOOKS` from `_proxy/owning.py`. A pool plugs in
separately, as the `Dispatcher` of its workers: see `worker.py`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from remoteobj._host.protocol import Question
from remoteobj._system.modules import Line
from remoteobj._wire.serialize import Sealed
from remoteobj._workers.call import BaseCall


@dataclass
class Hooks:
    # Returns the caller's logging settings, as the very same object until they change.
    log_settings: Callable[[], tuple[object, ...]]

    # Gives one of a worker's log records or warnings to the caller's handlers. It also gets the
    # worker's name, and the user's line that made the running call. A warning filter may raise.
    replay_log: Callable[[bytes, str, Line | None], None]

    # Replaces the arguments of a call that has to wait by a pickled copy, and grants the call the
    # loans among them. It returns False if the call is done, as it is when pickling fails.
    pickle_arguments: Callable[[BaseCall], bool]

    # Runs what a question asks for on behalf of a call, and returns the content of the answer. The
    # flag says that the waiter is blocking, in which case the coroutine must not suspend.
    answer_question: Callable[[Question, BaseCall, bool], Awaitable[Sealed]]
