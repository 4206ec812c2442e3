"""The batch that the drop-ins translate."""

from typing import Any

from remoteobj._backends.base import Backend
from remoteobj._backends.process import ProcessBackend
from remoteobj._batch import stepping
from remoteobj._batch.batches import AsyncBatch
from remoteobj._batch.results import Step
from remoteobj._proxy.wait import Started


class DropInBatch(AsyncBatch):
    """Its `obs` is one array or else a tuple by env, for each library to batch in its own way."""

    _seeds_globals = False  # The originals leave them as the factories seeded them.

    def __init__(
        self, *args: Any, backend: Backend | None, start_method: str | None = None, **options: Any
    ) -> None:
        if start_method not in (None, "fork", "forkserver", "spawn"):
            raise ValueError(f'a start method is "fork", "forkserver" or "spawn": {start_method!r}')
        backend = backend or ProcessBackend(start="fork" if start_method == "fork" else "fresh")
        super().__init__(*args, backend=backend, **options)
        self.records = self._scheduler.records
        self.records.stacks_parts = False

    def start_step(self, actions: Any) -> Started[Step]:
        return Started(stepping.step(self._scheduler, self._selection, actions))
