"""What a clean step does not need: messages, pickles, or work for the envs that it leaves out."""

import logging
import os
import sys
import sysconfig
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest

from remoteobj import AsyncBatch, ProcessBackend, SerializationError
from remoteobj._step.table import _DESCRIPTION_VERSION, Table
from tests.support.compare import assert_same
from tests.support.envs import ACTION, TIME, Recorder, echoes
from tests.support.objects import SIGKILL
from tests.support.processes import ROOT, eventually

FORK = ProcessBackend(start="fork" if os.name == "posix" else "fresh")
ARRAY = np.ones(4, np.float32)
PLAIN = ARRAY, 1.0, False, False, {}
INFO = {"lives": 3, "x": np.float64(1), "y": np.float32(2), "won": np.False_}
CLEAN = {
    "plain": PLAIN,
    "NumPy scalars": (ARRAY, np.float32(1), np.False_, np.False_, INFO),
    "an integer": (3, -1, False, False, {"mask": np.ones(6, np.int8)}),
    "text": ({"image": ARRAY, "mission": "go"}, 0, False, False, {"commands": ["look"]}),
    "an ending": (ARRAY, 1.0, True, False, {}),
}


class Constant:
    def __init__(self, result, first=None):
        self.result, self.first = result, result[0] if first is None else first

    def reset(self, seed=None):
        return self.first, {}

    def step(self, action):
        return self.result


def bytes_read_by_workers(batch):
    pids = set(batch.stats().pids.tolist()) - {os.getpid()}
    return sum(psutil.Process(pid).io_counters().read_chars for pid in pids)


@pytest.mark.posix
@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("layout", [{}, {"workers": 1, "use_caller": True}], ids=["each", "caller"])
def test_a_clean_step_sends_no_message(closing, name, layout):
    env_fns = [partial(Constant, CLEAN[name])] * 3
    batch = closing(AsyncBatch(env_fns, "same_step", backend=FORK, **layout))
    batch.reset()

    def some_steps_need_none():  # One that the machine holds up is handed to messages.
        before = bytes_read_by_workers(batch)
        for actions in np.zeros(3, int), np.ones((3, 2)), [0, 1, 2], ["a", "b", "c"]:
            assert batch.step(actions).rewards.tolist() == [CLEAN[name][1]] * 3
        return bytes_read_by_workers(batch) == before

    assert eventually(some_steps_need_none)


@pytest.mark.posix
@pytest.mark.parametrize("options", [{}, {"soft_timeout": 30}])
def test_a_send_and_recv_of_the_whole_batch_needs_no_message(closing, options):
    batch = closing(AsyncBatch([partial(Constant, PLAIN)] * 3, backend=FORK, **options))
    batch.reset()

    def needs_none():
        before = commands_begun()
        batch.send(np.zeros(3, int))
        assert batch.recv().ids.tolist() == [0, 1, 2]
        return commands_begun() == before

    def commands_begun():
        return [each.connection.transport.last_begun() for each in batch._group.workers]

    assert eventually(needs_none)


@pytest.mark.shared_workers
def test_a_step_that_is_sent_to_all_can_be_taken_in_any_way(make_async):
    batch = make_async(echoes(99, 99, 99))
    batch.reset()

    def send(action):
        batch.step([0, 0, 0])  # After this, the table is ready for the next.
        batch.send([action] * 3)

    send(1)
    assert batch[2].recv().obs[:, ACTION].tolist() == [1]
    assert batch.recv().ids.tolist() == [0, 1]
    send(2)
    with pytest.raises(RuntimeError, match="already in flight"):
        batch.step([0, 0, 0])
    assert batch.get("time") == [4, 4, 4]
    assert batch.recv(3).obs[:, ACTION].tolist() == [2, 2, 2]
    send(3)
    batch[0].reset()
    assert batch.recv().ids.tolist() == [1, 2]
    send(4)
    assert batch.recv().obs[:, ACTION].tolist() == [4, 4, 4]
    with pytest.raises(RuntimeError, match="send\\(\\) comes first"):
        batch.recv()


@pytest.mark.shared_workers
def test_actions_of_every_kind_and_size_arrive_as_copies(make_batch):
    batch, sent = make_batch([partial(Recorder, None)] * 3), []
    batch.reset()
    rows = np.arange(6).reshape(3, 2)
    for actions in (
        *(rows[:, 0], rows[:, 1], rows, rows + 1, rows.astype(np.float32), [0, 1.5, None], rows),
        *(np.ones((3, 50_000)), ["x" * 100_000, "", "y"], rows[::-1].T[0]),
    ):
        batch.step(actions)
        sent.append(actions.copy())
        actions[:] = [0] * 3 if type(actions) is list else actions[::-1].copy()
    assert_same(batch.get("actions"), [[each[env] for each in sent] for env in range(3)])


@pytest.mark.shared_workers
def test_results_that_outgrow_the_table_arrive(make_batch):
    info = {"text": "x" * 300_000}
    batch = make_batch([partial(Constant, (*PLAIN[:4], info))] * 3)
    batch.reset()
    assert [batch.step([0] * 3).env_infos for _ in range(3)] == [[info] * 3] * 3


@pytest.mark.contract
@pytest.mark.not_on_ray("no shared memory")
@pytest.mark.parametrize("first", [ARRAY, [0.0]], ids=["another dtype", "no array"])
def test_the_usual_observation_is_shared_whatever_reset_returns(make_async, first):
    usual = {"a": (np.arange(4.0), 1), "text": "t"}
    batch = make_async([partial(Constant, (usual, *PLAIN[1:]), first)] * 4, copy=False)
    batch.reset()
    for view in batch, batch[1:]:
        arrays = [view.step([0] * len(view)).obs["a"][0] for _ in range(8)]
        assert np.shares_memory(arrays[-1], arrays[-3])
        assert_same(arrays[-1], np.stack([usual["a"][0]] * len(view)))


def test_a_changed_log_level_reaches_the_next_step(make_async, caplog):
    batch, log = make_async(echoes()), logging.getLogger("stepping")
    batch.reset()
    for level in logging.ERROR, logging.ERROR, logging.INFO:
        with caplog.at_level(level, "stepping"):
            batch.step([0, 0, 0, partial(log.info, "at %d", level)])
    assert caplog.messages == ["at 20 (in env 3)"]


def test_other_threads_may_use_a_batch_while_it_steps(make_batch):
    batch, stop, seen = make_batch(echoes(*[10**6] * 4)), threading.Event(), []
    batch.reset()

    def look():
        while not stop.is_set():
            seen.append([*batch.last.obs[:, TIME], *batch.get("time"), *batch.stats().steps])
            time.sleep(0.001)

    (thread := threading.Thread(target=look)).start()
    try:
        for turn in range(1, 400):
            obs = batch.step(np.full(4, turn)).obs
            assert obs[:, [TIME, ACTION]].tolist() == [[turn, turn]] * 4
            time.sleep(0)
    finally:
        stop.set()
        thread.join()
    assert seen and (np.diff(seen, axis=0) >= 0).all()


def functions_called(work):
    """How many of the library's functions `work` enters, in the shortest of several runs."""

    def run():
        files = []
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
        try:
            work()
        finally:
            sys.setprofile(None)
        return sum(code.co_filename.startswith(str(ROOT / "remoteobj")) for code in files)

    # A step takes more if a worker is slow to answer, which is up to the machine.
    return min(run() for _ in range(50))


@pytest.mark.posix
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
            counts = [functions_called(use) for use in uses]
            batch.send(np.zeros(envs, int))
            batch.hasattr("step")  # Queues behind, so every step is now ready.
            return [*counts, functions_called(lambda: batch.recv(1))]

    assert calls(3000) == calls(300)


class Cramped:
    """Its worker may take only `spare` more MiB of address space, as under `ulimit -v`."""

    def __init__(self, spare, obs_bytes=1, info_bytes=0):
        import resource  # Windows has none.

        self.obs = np.zeros(obs_bytes, np.uint8)
        self.blob = bytes(info_bytes)
        limit = psutil.Process().memory_info().vms + spare * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

    def reset(self):
        return self.obs, {}

    def step(self, action):
        self.obs[0] += 1
        return self.obs, 0.0, False, False, {"blob": self.blob} if action else {}


@pytest.mark.posix
@pytest.mark.skipif(
    sysconfig.get_config_var("Py_GIL_DISABLED") == 1,
    reason="its allocator has reserved a gigabyte before the limit is set",
)
def test_an_info_that_there_is_no_memory_to_send_fails_only_its_step(closing):
    batch = closing(AsyncBatch([partial(Cramped, 50, info_bytes=100 * 2**20)] * 2))
    batch.reset()
    for _ in range(5):
        batch.step([0, 0])
    with pytest.raises(SerializationError, match="MemoryError") as caught:
        batch.step([1, 0])
    assert "ref()" not in str(caught.value)  # A step's result cannot stay in the worker.
    assert batch.step([0, 0]).obs.tolist() == [[7], [7]]


@pytest.mark.posix
def test_a_worker_with_no_room_for_the_observation_buffer_can_be_replaced(closing):
    env_fns = [partial(Cramped, 50, obs_bytes=4 * 2**20)] * 4
    batch = closing(AsyncBatch(env_fns, on_crash="restart"))
    batch.reset()
    batch[0].recycle()
    os.kill(batch.envs[1].pid, SIGKILL)
    batch[0].reset()
    assert batch.step([0] * 4).crashed.tolist() == [False, True, False, False]
    batch[1].reset()
    assert batch.step([0] * 4).obs[:, 0].tolist() == [2, 1, 2, 2]


def test_an_old_array_of_actions_is_not_taken_for_the_current_ones():
    class SameMemory:
        data = bytearray(2**20)

        def map(self, offset, size):
            return self.data

    caller, worker = (Table(SameMemory(), envs=1, workers=1) for _ in range(2))
    caller.write_actions(np.array([5]), 0)
    assert worker.read_actions(slice(1))[0].tolist() == [5]
    for power in 30, 31, 32:  # As if that many lists of actions had come since.
        caller._header[_DESCRIPTION_VERSION] = 2**power
        caller.write_actions(["look"], 0)
        assert worker.read_actions(slice(1))[0] == ["look"]
