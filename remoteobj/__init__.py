"""Any object in another process, and batches of environments built on that."""

from remoteobj._backends.process import ProcessBackend
from remoteobj._backends.ray import RayBackend
from remoteobj._batch.batches import AsyncBatch, SyncBatch
from remoteobj._batch.results import Reset, Step
from remoteobj._envs.dialects import Dialect
from remoteobj._errors import (
    CallTimeout,
    ClosedError,
    RemoteError,
    RemoteObjError,
    SerializationError,
    WorkerDied,
)
from remoteobj._proxy.future import Future, wait
from remoteobj._proxy.proxy import ChildProxy, LocalProxy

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
