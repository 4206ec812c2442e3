"""`Stats`: what each env has done, and what it costs.

The counts come from each env's latest row, which the caller already has. So no command is sent.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from remoteobj._batch.scheduler import Scheduler
from remoteobj._batch.selection import Selection
from remoteobj._step.loop import IN_USE
from remoteobj._system.platform import on_linux

_LONGEST_TABLE = 64  # A table with more envs is printed without its middle.
_MEBIBYTE = 2**20


@dataclass(frozen=True, repr=False, eq=False)
class Stats:
    """What `batch.stats()` returns. Each field is an array with an item for each env.

    It prints as a table, followed by advice if another layout of workers would be clearly faster.
    The counts outlast restarts and recycling.
    """

    ids: NDArray[np.intp]
    """The id of the env that each row is about."""
    steps: NDArray[np.intp]
    """How often the env's own `step` was called. Replayed rows do not count."""
    episodes: NDArray[np.intp]
    """How many episodes the env has finished."""
    returns: NDArray[np.float64]
    """The return of the episode that is under way or has just ended, summed over any agents."""
    lengths: NDArray[np.intp]
    """The number of steps in the episode that is under way or has just ended."""
    mean_returns: NDArray[np.float64]
    """The mean return of the env's last 100 finished episodes, or NaN if it has finished none."""
    step_seconds: NDArray[np.float64]
    """The mean time inside the env's own `step`, or NaN before its first step."""
    pids: NDArray[np.intp]
    """The id of the process that runs the env."""
    memory: NDArray[np.float64]
    """The bytes that the env's worker and its descendants use, divided among the worker's envs.

    On Linux a shared page is split among the processes that use it, so the figures can be added
    up. They are NaN if psutil is not installed, and on Ray.
    """
    restarts: NDArray[np.intp]
    """How often the env's worker was lost and replaced."""
    _advice: str = field(default="")

    def __repr__(self) -> str:
        columns: dict[str, Any] = {
            "env": self.ids,
            "steps": self.steps,
            "episodes": self.episodes,
            "return": self.returns,
            "length": self.lengths,
            "mean return": self.mean_returns,
            f"step ms ({IN_USE})": self.step_seconds * 1e3,
            "pid": self.pids,
            "memory MiB": self.memory / _MEBIBYTE,
            "restarts": self.restarts,
        }
        lines = _format_table(columns)
        return "\n".join([*lines, self._advice]).rstrip()


def _format_table(columns: dict[str, Any]) -> list[str]:
    """The lines of a table that has these columns of numbers, by their titles."""
    rows = [list(columns)]
    for numbers in zip(*columns.values(), strict=True):
        rows.append([_format_number(number) for number in numbers])
    if len(rows) > _LONGEST_TABLE + 1:
        half = _LONGEST_TABLE // 2
        rows[half:-half] = [["..."] * len(columns)]

    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells))
    return lines


def _format_number(number: Any) -> str:
    if isinstance(number, np.integer):
        return str(number)
    if math.isnan(number):
        return "-"
    return f"{number:.4g}"


def gather_stats(scheduler: Scheduler, selection: Selection) -> Stats:
    """This runs no command, so it works while a worker is busy or dead, and after `close`."""
    scheduler.catch_up(selection)
    memory = _memory_by_env(scheduler, selection)
    workers = [scheduler.shard_of[env].worker for env in selection.ids]
    latest = scheduler.reader.latest
    table = latest.table(selection.ids)
    steps_or_nan = np.where(table["steps"], table["steps"], math.nan)
    advice = scheduler.advisor.layout_advice(table) if selection is scheduler.whole else ""
    return Stats(
        ids=_integers(selection.ids),
        steps=table["steps"].astype(np.intp),
        episodes=table["episodes"].astype(np.intp),
        returns=table["total"].copy(),
        lengths=table["length"].astype(np.intp),
        mean_returns=latest.mean_returns(table),
        step_seconds=table["seconds"] / steps_or_nan,
        pids=_integers(worker.connection.pid or 0 for worker in workers),
        memory=memory,
        restarts=_integers(worker.restarts for worker in workers),
        _advice=advice,
    )


def _integers(values: Iterable[int]) -> NDArray[np.intp]:
    return np.fromiter(values, np.intp)


def _memory_by_env(scheduler: Scheduler, selection: Selection) -> NDArray[np.float64]:
    pids = set()
    if scheduler.group.memory is not None:  # Otherwise the workers may be on other machines.
        for shard in selection.shards:
            connection = shard.worker.connection
            if connection.pid and connection.exit is None:
                pids.add(connection.pid)
    bytes_by_pid = _memory_with_descendants(pids)

    sizes = []
    for env in selection.ids:
        shard = scheduler.shard_of[env]
        worker_bytes = bytes_by_pid.get(shard.worker.connection.pid, math.nan)
        sizes.append(worker_bytes / len(shard.ids))
    return np.array(sizes)


def _memory_with_descendants(pids: set[int]) -> dict[int | None, float]:
    """For each of `pids` that is alive, the bytes that it and its descendants use."""
    try:
        import psutil
    except ImportError:
        return {}

    # Each search for descendants reads about every process of the machine, so make only one.
    caller = os.getpid()
    children = defaultdict[int, list[int]](list)
    if pids - {caller}:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                children[process.ppid()].append(process.pid)
    children.pop(caller, None)  # These lead mostly to workers, which have rows of their own.

    sizes = defaultdict[int | None, float](float)
    for pid in pids:
        unvisited = [pid]
        while unvisited:
            member = unvisited.pop()
            unvisited += children.pop(member, ())
            with suppress(psutil.Error):
                process = psutil.Process(member)
                # The proportional set size splits a shared page among its users.
                size = process.memory_full_info().pss if on_linux() else process.memory_info().rss
                sizes[pid] += size
    return sizes
