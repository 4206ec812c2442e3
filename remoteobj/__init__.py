"""Run any object in another process, and run batches of environments on the same workers.

- `ChildProxy` runs one object in a worker process, and `ProxyPool` runs several replicas of one.
- `AsyncBatch` steps many environments in workers, and `SyncBatch` steps them in your own process.
- `Episodes` plays a pool of games on a batch.
- The modules of `remoteobj.compat` have drop-ins for the vector envs of other libraries.

Every worker imports this package too, and should start quickly. So each public name, apart from the
errors, is imported only when it is first used.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from remoteobj._errors import (
    CallCancelled,
    CallTimeout,
    ClosedError,
    RemoteError,
    RemoteObjError,
    SerializationError,
    WorkerDied,
)

# To add a public name, list it three times: here, in `__all__`, and in `_MODULE_OF`.
if _typing.TYPE_CHECKING:
    from remoteobj._backends.process import ProcessBackend
    from remoteobj._backends.ray import RayBackend
    from remoteobj._batch.batches import AsyncBatch, SyncBatch
    from remoteobj._batch.results import Reset, Step
    from remoteobj._batch.snapshots import Snapshot
    from remoteobj._batch.stats import Stats
    from remoteobj._copying.copy_hooks import register_at_copy
    from remoteobj._envs.dialects import Dialect
    from remoteobj._episodes.episodes import Episode, Episodes
    from remoteobj._pool.pool import ProxyPool
    from remoteobj._proxy.future import Future, as_completed, wait
    from remoteobj._proxy.interface import Proxy, Ref
    from remoteobj._proxy.loans import lend
    from remoteobj._proxy.proxies import ChildProxy, LocalProxy
    from remoteobj._proxy.stream import Stream
    from remoteobj._wire.named import by_name
    from remoteobj._workers.backend import Backend

__version__ = "0.3.0"

__all__ = [
    "AsyncBatch",
    "Backend",
    "CallCancelled",
    "CallTimeout",
    "ChildProxy",
    "ClosedError",
    "Dialect",
    "Episode",
    "Episodes",
    "Future",
    "LocalProxy",
    "ProcessBackend",
    "Proxy",
    "ProxyPool",
    "RayBackend",
    "Ref",
    "RemoteError",
    "RemoteObjError",
    "Reset",
    "SerializationError",
    "Snapshot",
    "Stats",
    "Step",
    "Stream",
    "SyncBatch",
    "WorkerDied",
    "as_completed",
    "by_name",
    "lend",
    "register_at_copy",
    "wait",
]

# The module of each name that is imported on first use. Importing them all would load asyncio and
# NumPy, which many workers never need.
_MODULE_OF = {
    "AsyncBatch": "_batch.batches",
    "Backend": "_workers.backend",
    "ChildProxy": "_proxy.proxies",
    "Dialect": "_envs.dialects",
    "Episode": "_episodes.episodes",
    "Episodes": "_episodes.episodes",
    "Future": "_proxy.future",
    "LocalProxy": "_proxy.proxies",
    "ProcessBackend": "_backends.process",
    "Proxy": "_proxy.interface",
    "ProxyPool": "_pool.pool",
    "RayBackend": "_backends.ray",
    "Ref": "_proxy.interface",
    "Reset": "_batch.results",
    "Snapshot": "_batch.snapshots",
    "Stats": "_batch.stats",
    "Step": "_batch.results",
    "Stream": "_proxy.stream",
    "SyncBatch": "_batch.batches",
    "as_completed": "_proxy.future",
    "by_name": "_wire.named",
    "lend": "_proxy.loans",
    "register_at_copy": "_copying.copy_hooks",
    "wait": "_proxy.future",
}

# A worker in another environment may use these names on Python 3.9. The others need 3.11.
_FOR_WORKERS = ("Dialect", "by_name", "register_at_copy")

if not _typing.TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'remoteobj' has no attribute {name!r}")
        if _sys.version_info < (3, 11) and name not in _FOR_WORKERS:
            raise ImportError(f"remoteobj.{name} is for the caller, and needs Python 3.11")
        module = _importlib.import_module(f"remoteobj.{_MODULE_OF[name]}")
        value = getattr(module, name)
        globals()[name] = value  # So that this function is not called for the name again.
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
