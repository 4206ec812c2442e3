"""The floor: a batch's design with none of its guarantees, to show what those cost.

It has one shared table, one write that wakes all workers, and one back from the last to finish.
It has no errors, time limits, counts or `last`, and is not safe to interrupt.
"""

import importlib
import itertools
import math
import mmap
import os
import pickle
import select
import signal
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from benchmarks.workloads import Workload
from remoteobj._system.cores import usable_cores


def _shared(shape: tuple[int, ...], dtype: Any) -> Any:
    return np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize))


class Floor:
    def __init__(self, workload: Workload, workers: int, use_caller: bool) -> None:
        self._loop = importlib.import_module("benchmarks.floor_loop")  # `make bench` builds it.
        with workload.factory() as env:
            obs, count = np.asarray(env.reset()[0]), workload.envs
        self._actions = _shared(workload.actions[0].shape, workload.actions[0].dtype)
        self._columns = [_shared((count, *obs.shape), obs.dtype)]
        self._columns += [_shared((count,), dtype) for dtype in (float, bool, bool)]
        self._columns[-1][:] = True  # So that each env begins with a reset.
        self._begun, self._finished = (_shared((1,), np.int64).data for _ in range(2))
        self._start, self._finish = os.eventfd(0), os.eventfd(0)
        self._spins = workers + use_caller <= usable_cores()
        self._has_infos, self._boxes = _shared((1,), bool).data, list[mmap.mmap]()
        self._pids, shares = list[int](), workers + use_caller
        rows = [slice(i * count // shares, (i + 1) * count // shares) for i in range(shares)]
        for own in rows[use_caller:]:
            self._boxes.append(mmap.mmap(-1, 2**16))
            if not (pid := os.fork()):
                self._work(self._stepper(workload, own), workers)
            self._pids.append(pid)
        self._step_own = self._stepper(workload, rows[0]) if use_caller else list

    def _stepper(self, workload: Workload, rows: slice) -> Callable[[], list[Any]]:
        envs = [workload.factory() for _ in self._actions[rows]]
        views = [column[rows].data for column in self._columns]
        return partial(
            self._loop.step, [(e.step, e.reset) for e in envs], self._actions[rows], views
        )

    def _work(self, step: Callable[[], list[Any]], workers: int) -> NoReturn:
        try:
            (started := select.epoll()).register(self._start, select.EPOLLIN | select.EPOLLET)
            for number in itertools.count(1):
                if self._spins:
                    self._loop.spin(self._begun, number)
                while self._begun[0] != number:
                    started.poll()
                if infos := step():
                    self._boxes[-1].seek(0)
                    self._boxes[-1].write(pickle.dumps(infos, 5))
                    self._has_infos[0] = True
                if self._loop.increment(self._finished) == number * workers:
                    os.eventfd_write(self._finish, 1)
        finally:
            os._exit(1)

    def step(self, actions: Any) -> tuple[Any, ...]:
        self._actions[...] = actions
        if self._pids:
            number = self._loop.increment(self._begun)
            os.eventfd_write(self._start, 1)
        infos = self._step_own()
        if self._pids:
            if self._spins:
                self._loop.spin(self._finished, number * len(self._pids))
            os.eventfd_read(self._finish)
            for box in self._boxes if self._has_infos[0] else ():
                infos += pickle.loads(box)
        obs, rewards, terminated, truncated = self._columns
        return obs.copy(), rewards.copy(), terminated.copy(), truncated.copy(), infos

    def close(self) -> None:
        for pid in self._pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        os.close(self._start)
        os.close(self._finish)
