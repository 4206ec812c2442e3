"""Ordinary steps stay on the short way. These tests count work, and never time it."""

import os
import sys
from functools import partial

import numpy as np
import pytest

from remoteobj import AsyncBatch, ProcessBackend, SyncBatch
from remoteobj._step.obs_buffer import NO_SLOT
from tests.support.compare import assert_same
from tests.support.processes import ROOT

FORK = ProcessBackend(start="fork" if os.name == "posix" else "fresh")
ARRAY = np.ones(4, np.float32)
PLAIN = ARRAY, 1.0, False, False, {}
INFO = {"lives": 3, "x": np.float64(1), "y": np.float32(2), "won": np.False_}
WITH_NUMPY = ARRAY, np.float32(1), np.False_, np.False_, INFO
ORDINARY = {
    "plain": PLAIN,
    "NumPy scalars": WITH_NUMPY,
    "an integer": (3, -1, False, False, {"mask": np.ones(6, np.int8)}),
    "a tuple": ((1, 2, 0), 0.0, False, False, {}),
    "a dict": ({"image": ARRAY, "direction": 1, "mission": "go"}, 0, False, False, {}),
}


class Constant:
    def __init__(self, result, first=None):
        self.result, self.first = result, result[0] if first is None else first

    def reset(self, seed=None):
        return self.first, {}

    def step(self, action):
        return self.result


def functions_called(work):
    """The library's functions that `work` enters, in the shortest of several runs."""

    def run():
        names = []

        def profile(frame, event, _):
            if event == "call" and frame.f_code.co_filename.startswith(str(ROOT / "remoteobj")):
                names.append(frame.f_code.co_qualname)

        sys.setprofile(profile)
        try:
            work()
        finally:
            sys.setprofile(None)
        return names

    # A step takes more if a worker is slow to answer, which is up to the machine.
    return min((run() for _ in range(50)), key=len)


def calls_for_a_step(kind, result, envs):
    with kind([partial(Constant, result)] * envs) as batch:
        batch.reset()
        return functions_called(lambda: [*batch.step(np.zeros(envs, int))])


@pytest.mark.posix
def test_a_step_of_two_workers_takes_few_calls():
    two_workers = partial(AsyncBatch, workers=2, backend=FORK)
    assert 10 < len(calls_for_a_step(two_workers, PLAIN, 64)) <= 30


@pytest.mark.parametrize(
    "kind",
    [
        SyncBatch,
        *(partial(AsyncBatch, workers=1, backend=FORK, use_caller=u) for u in (True, False)),
    ],
    ids=["sync", "caller", "worker"],
)
def test_an_info_and_numpy_scalars_take_two_calls_for_each_env(kind):
    few, many = (len(calls_for_a_step(kind, WITH_NUMPY, envs)) for envs in (8, 40))
    assert 0 <= many - few <= 2 * 32


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.posix
def test_an_ordinary_step_is_neither_pickled_nor_given_to_the_runner(name):
    names = calls_for_a_step(SyncBatch, ORDINARY[name], 4)
    assert "EnvShard.step" in names
    assert not [each for each in names if "EnvRunner" in each or each == "_copy"]
    names = calls_for_a_step(partial(AsyncBatch, workers=1, backend=FORK), ORDINARY[name], 4)
    assert "ShardProxy.apply" in names
    assert not {"ShardProxy._apply_report", "unseal"}.intersection(names)


def is_shared(step):
    return NO_SLOT not in step._results.slots


@pytest.mark.not_on_ray("no shared memory")
@pytest.mark.parametrize("mode", [False, "next_step", "same_step"])
@pytest.mark.parametrize("obs", [ARRAY, {"a": (ARRAY, 1), "text": "t"}], ids=["array", "nested"])
@pytest.mark.parametrize("ends", [False, True])
def test_observations_travel_in_shared_memory(make_batch, mode, obs, ends):
    batch = make_batch([partial(Constant, (obs, 0.0, ends, False, {}))] * 4, mode)
    batch.reset()
    for _ in range(6):
        assert is_shared(batch.step([0] * 4)) and is_shared(batch[[3, 0]].step([0, 0]))
        batch.send([0] * 4)
        assert is_shared(batch.recv(1)) and is_shared(batch.recv())


@pytest.mark.not_on_ray("no shared memory")
@pytest.mark.parametrize("first", [ARRAY, ARRAY[:1], [0.0]], ids=["dtype", "shape", "no array"])
def test_the_usual_observation_is_shared_whatever_reset_returns(make_batch, first):
    usual = np.arange(4.0)
    batch = make_batch([partial(Constant, (usual, 0.0, False, False, {}), first)] * 4)
    batch.reset()
    steps = [batch.step([0] * 4) for _ in range(5)]
    assert is_shared(steps[-1])
    for step in *steps, batch.last:
        assert_same(step.obs, np.stack([usual] * 4))


def test_work_for_one_env_does_not_grow_with_the_batch():
    def calls(envs):
        with AsyncBatch([partial(Constant, PLAIN)] * envs, workers=2, backend=FORK) as batch:
            batch.reset()
            last = batch[envs - 1]
            uses = (
                lambda: last.reset(seed=1),
                lambda: last.step([0]),
                lambda: batch[envs - 2 :],
                lambda: last.last,
            )
            counts = [len(functions_called(use)) for use in uses]
            batch.send(np.zeros(envs, int))
            batch.hasattr("step")  # Queues behind, so every step is now ready.
            return [*counts, len(functions_called(lambda: batch.recv(1)))]

    assert calls(3000) == calls(300)
