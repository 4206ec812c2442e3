"""A closed batch holds nothing, even while the program still refers to it."""

import gc
import os
import signal
from contextlib import suppress

import psutil
import pytest

from remoteobj import AsyncBatch, WorkerDied
from tests.support.envs import echoes
from tests.support.processes import shared_maps


def step(batch):
    return [batch.step([0, 0]) for _ in range(5)]


def step_a_view_last(batch):
    return step(batch), batch[0].step([0])


def leave_a_step_unread(batch):
    return step(batch), batch.send([0, 0])


def recycle(batch):
    return batch.recycle()


def restore(batch):
    snapshot = batch.snapshot()
    return snapshot, batch.restore(snapshot)


def crash(batch):
    os.kill(batch.envs[1].pid, signal.SIGKILL)
    with suppress(WorkerDied):
        step(batch)


@pytest.mark.parametrize(
    ("use", "options"),
    [
        (step, {"use_caller": True, "workers": 1}),
        (step_a_view_last, {"use_caller": True, "workers": 1}),
        (leave_a_step_unread, {"use_caller": True, "workers": 1}),
        (recycle, {"use_caller": True, "workers": 1}),
        (step, {"recycle_after": 1, "auto_reset": True}),
        (recycle, {}),
        (restore, {}),
        (crash, {}),
        (crash, {"on_crash": "restart"}),
    ],
)
def test_it_gives_back_its_shared_memory_and_descriptors(use, options):
    def usage():
        gc.collect()
        return shared_maps(), psutil.Process().num_fds()

    before = usage()
    length = 2 if "recycle_after" in options else 100
    with AsyncBatch(echoes(length, length, quiet=True), **options) as batch:
        batch.reset()
        results = use(batch)
    assert usage() == before, results
