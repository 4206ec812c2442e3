"""What proxies, pools and batches share as the owners of workers: starting and closing them."""

import math
from typing import Self

from remoteobj._backends.process import ProcessBackend
from remoteobj._logs.replay import log_settings, replay
from remoteobj._proxy.loans import answer_question, pickle_now
from remoteobj._workers.backend import Backend, Factory, check_limit
from remoteobj._workers.closing import OrderlyClose
from remoteobj._workers.connection import USUAL_LIMITS, CloseLimits, Label
from remoteobj._workers.group import WorkerGroup
from remoteobj._workers.hooks import Hooks

# Every `WorkerGroup` gets these.
WORKER_HOOKS = Hooks(
    log_settings=log_settings,
    replay_log=replay,
    pickle_arguments=pickle_now,
    answer_question=answer_question,
)


def choose_backend(backend: object) -> Backend:
    """Check a user's `backend` argument, and return the backend that it means."""
    if backend is None:
        return ProcessBackend()
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be ProcessBackend(...) or RayBackend(...), not {backend!r}")
    return backend


def start_group(
    factory: Factory,
    names: list[str],
    backend: Backend | None,
    timeout: float | None,
    max_restarts: float,
) -> WorkerGroup:
    """Start a worker for each name, and wait until `factory` has built an object in each.

    Error messages call a worker by its name. With no `backend`, the objects are in this process.
    """
    if not callable(factory):
        raise TypeError(
            f"expected a function that builds the object, not a {type(factory).__name__}; "
            "pass the class, or wrap its construction in a lambda"
        )
    advice = _advice_after_loss(max_restarts)
    labels = [Label(name, (), advice) for name in names]
    factories = [factory] * len(names)
    seconds = check_limit("timeout", timeout)
    return WorkerGroup(factories, labels, backend, WORKER_HOOKS, seconds, max_restarts)


def _advice_after_loss(max_restarts: float) -> str:
    """Return the sentence that ends the error for a worker that has died or was killed."""
    if max_restarts == 0:
        return 'Call restart() to carry on with a new worker, or pass on_crash="restart".'
    if max_restarts == math.inf:
        return "The next command gets a new worker."
    return (
        f"It is replaced up to max_restarts={max_restarts} times in a row. After that, every "
        "command fails until you call restart(); max_restarts=None removes the limit."
    )


class Closing:
    """Gives `close`, `with` and `async with` to the owner of a `WorkerGroup`."""

    _group: WorkerGroup

    def close(self, timeout: float | None = None) -> None:
        """Finish the commands that have futures, close each object, and end the workers.

        Leaving a `with` or `async with` block does the same, and closing twice is harmless.

        Everything is ended even if something goes wrong, and the error is raised afterwards. If an
        object's own `close` method raises, you get that exception. While another exception is being
        handled, the error is only logged, so that it does not hide that exception.

        Args:
            timeout: The seconds that all the commands together may take. Each object's `close` and
                its worker's exit get as many again. By default each command gets 60 seconds, and so
                does each object's `close`.

        Raises:
            WorkerDied: A worker has died, and no earlier error has told you so.
            CallTimeout: An object's own `close` method did not finish in time.
            ClosedError: Some commands did not finish in time, and were dropped.
        """
        OrderlyClose(self._group, CloseLimits(close=timeout)).run()

    def __enter__(self) -> Self:
        self._group.check_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        OrderlyClose(self._group, USUAL_LIMITS, error).run()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await OrderlyClose(self._group, USUAL_LIMITS, error).run_async()
