"""What is particular to `use_caller=True`. The shared fixtures run it beside the other layouts."""

import asyncio
import os
import random
from functools import partial

import numpy as np
import pytest

from remoteobj import AsyncBatch, WorkerDied
from tests.support.envs import ACTION, Echo, echoes
from tests.support.objects import kill_self, wait_for
from tests.support.processes import descendants, eventually


@pytest.fixture
def make(backend, closing):
    def make(env_fns, *args, **options):
        return closing(AsyncBatch(env_fns, *args, use_caller=True, backend=backend(), **options))

    return make


@pytest.mark.parametrize(
    ("workers", "sizes"), [(None, [1] * 5), (1, [3, 2]), ("auto", [2, 2, 1]), (9, [1] * 5)]
)
@pytest.mark.posix
def test_the_caller_has_the_first_share(workers, sizes, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 5})
    with AsyncBatch([Echo] * 5, workers=workers, use_caller=True) as batch:
        pids = batch.apply(lambda _: os.getpid())
    assert pids[0] == os.getpid()
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == sizes


def test_a_single_env_needs_no_process():
    before = descendants()
    with AsyncBatch([Echo], use_caller=True) as batch:
        batch.reset()
        assert batch.step([4]).obs[0, ACTION] == 4 and descendants() == before


@pytest.mark.smoke
@pytest.mark.contract
def test_the_caller_steps_while_the_worker_does(make, tmp_path):
    batch = make(echoes(9, 9))
    batch.reset()

    def once_the_worker_is_busy():
        assert eventually((tmp_path / "go.started").exists)
        (tmp_path / "go").touch()
        return 7

    step = batch.step([once_the_worker_is_busy, partial(wait_for, tmp_path / "go")])
    assert step.obs[:, ACTION].tolist() == [7, 0]


def test_send_and_astep_run_the_callers_share_at_once(make, tmp_path):
    batch = make(echoes(9, 9))
    batch.reset()
    batch.send([1, partial(wait_for, tmp_path / "go")])
    assert batch.recv(1, timeout=0).ids.tolist() == [0]
    (tmp_path / "go").touch()
    assert batch.recv().ids.tolist() == [1]
    assert asyncio.run(batch.astep([2, 3])).obs[:, ACTION].tolist() == [2, 3]


def test_values_from_the_callers_share_are_copies_and_its_streams_are_left_alone(make):
    batch = make(echoes(9, 9))
    before = random.getstate(), np.random.get_state()[1].tolist()
    batch.reset(seed=0)
    batch.get("items")[0].append("edited")
    assert batch.get("items") == [[], []]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.contract
def test_a_lost_worker_leaves_the_callers_share_usable(make):
    batch = make(echoes(9, 9))
    batch.reset()
    with pytest.raises(WorkerDied) as caught:
        batch.step([1, kill_self])
    assert caught.value.ids == [1] and "on_crash" not in str(caught.value)
    assert batch[0].step([2]).obs[0, ACTION] == 2


@pytest.mark.parametrize("setting", [{"timeout": 5}, {"on_crash": "restart"}])
def test_what_needs_isolation_is_refused(setting):
    with pytest.raises(ValueError, match=f"use_caller=True cannot go with {next(iter(setting))}"):
        AsyncBatch([Echo] * 2, use_caller=True, **setting)


def test_it_is_a_flag():
    with pytest.raises(TypeError, match="True or False"):
        AsyncBatch([Echo] * 2, use_caller="no")
