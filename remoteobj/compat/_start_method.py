"""The start methods of `multiprocessing`, as backends."""

from remoteobj._proxy.backend import Backend
from remoteobj._proxy.process.backend import ProcessBackend


def backend_for(start_method: str | None, backend: Backend | None) -> Backend:
    if start_method not in (None, "fork", "forkserver", "spawn"):
        raise ValueError(
            f'the start method is "fork", "forkserver" or "spawn", not {start_method!r}'
        )
    return backend or ProcessBackend(start="fork" if start_method == "fork" else "fresh")
