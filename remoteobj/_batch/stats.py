"""`Stats`: what each env has done, and what it costs."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from remoteobj._batch.scheduler import Scheduler
from remoteobj._batch.selection import Selection
from remoteobj._step.loop import IN_USE
from remoteobj._system.platform import on_linux

_LONGEST_TABLE = 64


@dataclass(frozen=True, repr=False, eq=False)
class Stats:
    """An array by env for each field. Prints as a table."""

    ids: NDArray[np.intp]
    """Which env each row is about."""
    steps: NDArray[np.intp]
    """Calls of the env's own `step`. Replayed rows do not count."""
    episodes: NDArray[np.intp]
    """The episodes that have finished."""
    returns: NDArray[np.float64]
    """Of the episode that is under way or has just ended. Several agents' are summed."""
    lengths: NDArray[np.intp]
    """The steps of that episode."""
    mean_returns: NDArray[np.float64]
    """Of the last 100 finished episodes."""
    step_seconds: NDArray[np.float64]
    """The mean time inside the env's own `step`."""
    pids: NDArray[np.intp]
    """The process of the env's worker."""
    memory: NDArray[np.float64]
    """The env's share of the bytes that its worker and that one's descendants use.

    On Linux a shared page is split among its users, so this adds up. NaN without psutil, or on Ray.
    """
    restarts: NDArray[np.intp]
    """How often its worker was lost and replaced."""
    _advice: str = field(default="")

    def __repr__(self) -> str:
        columns: dict[str, Any] = {
            each.name: getattr(self, each.name) for each in fields(self)[:-1]
        }
        columns["step_seconds"], columns["memory"] = self.step_seconds * 1e3, self.memory / 2**20
        titles = "env steps episodes return length mean_return step_ms pid memory_MiB restarts"
        rows = [[title.replace("_", " ") for title in titles.split()]]
        rows[0][rows[0].index("step ms")] += f" ({IN_USE})"
        rows += ([*map(_cell, row)] for row in zip(*columns.values(), strict=True))
        if len(rows) > _LONGEST_TABLE + 1:
            rows[_LONGEST_TABLE // 2 : -_LONGEST_TABLE // 2] = [["..."] * len(columns)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([*lines, self._advice]).rstrip()


def _cell(number: Any) -> str:
    if isinstance(number, np.integer):
        return str(number)
    return "-" if math.isnan(number) else f"{number:.4g}"


def gather_stats(scheduler: Scheduler, selection: Selection) -> Stats:
    """This runs no command, so it works while a worker is busy or dead, and after `close`."""
    scheduler.catch_up(selection)
    is_here = scheduler.group.memory is not None
    connections = [shard.worker.connection for shard in selection.shards]
    memory = _memory({c.pid for c in connections if is_here and c.pid and c.exit is None})
    shards, latest = [scheduler.shard_of[env] for env in selection.ids], scheduler.reader.latest
    workers = [shard.worker for shard in shards]
    table = latest.table(selection.ids)
    return Stats(
        ids=_integers(selection.ids),
        steps=table["steps"].astype(np.intp),
        episodes=table["episodes"].astype(np.intp),
        returns=table["total"].copy(),
        lengths=table["length"].astype(np.intp),
        mean_returns=latest.mean_returns(table),
        step_seconds=table["seconds"] / np.where(table["steps"], table["steps"], math.nan),
        pids=_integers(worker.connection.pid or 0 for worker in workers),
        memory=np.array(
            [memory.get(s.worker.connection.pid, math.nan) / len(s.ids) for s in shards]
        ),
        restarts=_integers(worker.restarts for worker in workers),
        _advice=scheduler.advisor.layout_advice(table) if selection is scheduler.whole else "",
    )


def _integers(values: Iterable[int]) -> NDArray[np.intp]:
    return np.fromiter(values, np.intp)


def _memory(pids: set[int]) -> dict[int | None, float]:
    """The bytes of each that lives and its descendants. A shared page is split among its users."""
    try:
        import psutil
    except ImportError:
        return {}
    children = defaultdict[int, list[int]](list)
    caller = os.getpid()
    # Each search for descendants reads about every process of the machine, so make only one.
    for process in psutil.Process().children(recursive=True) if pids - {caller} else ():
        with suppress(psutil.Error):
            children[process.ppid()].append(process.pid)
    children.pop(caller, None)  # They lead mostly to workers, which have rows of their own.
    sizes = defaultdict[int | None, float](float)
    for pid in pids:
        family = [pid]
        while family:
            family += children.pop(member := family.pop(), ())
            with suppress(psutil.Error):
                process = psutil.Process(member)
                size = process.memory_full_info().pss if on_linux() else process.memory_info().rss
                sizes[pid] += size
    return sizes
