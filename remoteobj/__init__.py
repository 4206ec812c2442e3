"""Any object in another process, and batches of environments built on that."""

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

# Imported on first use, because a worker needs neither asyncio nor, for many objects, NumPy.
_MODULES = {
    "_workers.backend": ["Backend"],
    "_backends.process": ["ProcessBackend"],
    "_backends.ray": ["RayBackend"],
    "_batch.batches": ["AsyncBatch", "SyncBatch"],
    "_batch.results": ["Reset", "Step"],
    "_batch.snapshots": ["Snapshot"],
    "_batch.stats": ["Stats"],
    "_envs.dialects": ["Dialect"],
    "_episodes.episodes": ["Episode", "Episodes"],
    "_copying.copy_hooks": ["register_at_copy"],
    "_proxy.future": ["Future", "as_completed", "wait"],
    "_pool.pool": ["ProxyPool"],
    "_proxy.proxies": ["ChildProxy", "LocalProxy"],
    "_proxy.interface": ["Proxy", "Ref"],
    "_proxy.stream": ["Stream"],
    "_wire.named": ["by_name"],
    "_proxy.loans": ["lend"],
}

# A worker in another environment may use these on Python 3.9.
_FOR_WORKERS = ("Dialect", "by_name", "register_at_copy")

if not _typing.TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                if _sys.version_info < (3, 11) and name not in _FOR_WORKERS:
                    raise ImportError(f"remoteobj.{name} is for the caller, and needs Python 3.11")
                globals()[name] = getattr(_importlib.import_module(f"remoteobj.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'remoteobj' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
