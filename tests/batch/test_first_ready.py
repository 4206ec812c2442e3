import asyncio
from functools import partial

import pytest

from tests.support.envs import ACTION, ID, TIME, echoes
from tests.support.objects import raise_, wait_for
from tests.support.processes import eventually


@pytest.fixture
def stalled(make_async, tmp_path):
    """A batch with a step in flight for every env. Env 0 waits for the file `go`."""
    batch = make_async(echoes(), workers=None)
    batch.reset()
    batch.send([partial(wait_for, tmp_path / "go"), 1, 2, 3])
    return batch


@pytest.mark.shared_workers
def test_recv_returns_exactly_count_rows_in_the_order_sent(make_batch):
    batch = make_batch(echoes())
    batch.reset()
    batch.send([13, 10], ids=[3, 0])
    batch.send([12, 11], ids=[2, 1])
    batch.get("id")  # Queues behind, so all four are now ready.
    first, rest = batch.recv(1), batch.recv()
    assert first.ids.tolist() == [3] and rest.ids.tolist() == rest.obs[:, ID].tolist() == [0, 2, 1]
    assert rest.obs[:, ACTION].tolist() == [10, 12, 11]


@pytest.mark.smoke
@pytest.mark.contract
def test_a_slow_env_holds_nobody_up_and_is_not_starved(stalled, tmp_path):
    for time in range(1, 20):
        step = stalled.recv(3)
        assert step.ids.tolist() == [1, 2, 3] and step.obs[:, TIME].tolist() == [time] * 3
        stalled.send([0] * 3, step.ids)
    (tmp_path / "go").touch()
    stalled.get("id")
    assert stalled.recv(1).ids.tolist() == [0]


@pytest.mark.contract
def test_a_timeout_or_cancellation_consumes_nothing(stalled, tmp_path):
    with pytest.raises(TimeoutError):
        stalled.recv(timeout=0.1)
    with pytest.raises(TimeoutError):
        asyncio.run(stalled.arecv(4, timeout=0.05))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(stalled.arecv(), 0.05))
    (tmp_path / "go").touch()
    assert asyncio.run(stalled.arecv()).obs[:, ACTION].tolist() == [0, 1, 2, 3]


def test_polling_with_a_zero_timeout_finds_what_is_ready(stalled):
    def poll():
        try:
            return stalled.recv(3, timeout=0).ids.tolist() == [1, 2, 3]
        except TimeoutError:
            return False

    assert eventually(poll)


def test_with_steps_in_flight_call_queues_step_refuses_and_reset_discards(make_batch):
    batch = make_batch(echoes())
    batch.reset()
    batch.send([1] * 4)
    assert batch.get("steps") == [1] * 4
    for refused in lambda: batch.step([2] * 4), lambda: batch.send([2], [1]):
        with pytest.raises(RuntimeError, match="in flight"):
            refused()
    with pytest.raises(RuntimeError, match="for ever"):
        batch.recv(5)
    batch[:2].reset()
    assert batch[:2].step([3, 3]).obs[:, ACTION].tolist() == [3, 3]
    assert batch.recv().ids.tolist() == [2, 3]


@pytest.mark.shared_workers
def test_a_view_receives_only_its_own_envs(make_batch):
    batch = make_batch(echoes())
    batch.reset()
    batch.send([0] * 4)
    assert batch[[1, 3]].recv().ids.tolist() == [1, 3]
    assert batch.recv().ids.tolist() == [0, 2]


@pytest.mark.shared_workers
def test_an_error_consumes_only_the_env_that_raised(make_batch):
    batch = make_batch(echoes())
    batch.reset()
    batch.send([0, partial(raise_, KeyError("bad")), 2, 3])
    with pytest.raises(KeyError, match="env 1"):
        batch.recv()
    assert batch.recv().ids.tolist() == [0, 2, 3]


@pytest.mark.contract
def test_a_waiting_recv_sees_a_step_that_is_sent_later(stalled):
    stalled.recv(3)

    async def main():
        receiving = asyncio.create_task(stalled.arecv(1))
        await asyncio.sleep(0.01)
        stalled.send([7], [2])
        return await receiving

    assert asyncio.run(main()).ids.tolist() == [2]
