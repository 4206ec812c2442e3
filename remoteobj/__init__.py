"""Any object in another process, and batches of environments built on that."""

from remoteobj._batch.batches import AsyncBatch, SyncBatch
from remoteobj._batch.dialects import Dialect
from remoteobj._batch.results import Reset, Step
from remoteobj._errors import (
    CallTimeout,
    ClosedError,
    RemoteError,
    RemoteObjError,
    SerializationError,
    WorkerDied,
)
from remoteobj._proxy.future import Future, wait
from remoteobj._proxy.process.backend import ProcessBackend
from remoteobj._proxy.proxies import ChildProxy, LocalProxy
from remoteobj._proxy.ray import RayBackend

__all__ = [
    "AsyncBatch",
    "CallTimeout",
    "ChildProxy",
    "ClosedError",
    "Dialect",
    "Future",
    "LocalProxy",
    "ProcessBackend",
    "RayBackend",
    "RemoteError",
    "RemoteObjError",
    "Reset",
    "SerializationError",
    "Step",
    "SyncBatch",
    "WorkerDied",
    "wait",
]
