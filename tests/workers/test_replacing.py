"""A worker that is replaced, for any reason, while other things are going on."""

import asyncio
import logging
import os
import random
import time
import warnings
from functools import partial

import pytest

from remoteobj import AsyncBatch, ClosedError, ProcessBackend, WorkerDied
from tests.support.objects import kill_self, raise_, wait_for
from tests.support.processes import eventually


class Game:
    """Each episode ends when told to. Its factory seeds it, and it draws one level for each."""

    hint = None

    def __init__(self):
        self.random, self.time = random.Random(1), 0

    def reset(self, seed=None):
        self.random, self.time = self.random if seed is None else random.Random(seed), 0
        return 0, {"level": self.random.random(), "seed": seed}

    def step(self, action):
        action = action() if callable(action) else action
        self.time += 1
        return self.time, 1.0, action == "end", False, {"hint": self.hint}

    def give_hint(self, hint):
        self.hint = hint
        return self.time

    def tools(self):
        return [self.time]


class SlowToClose(Game):
    def __init__(self, go):
        super().__init__()
        self.close = partial(wait_for, go)


@pytest.mark.contract
def test_commands_behind_an_ending_wait_for_the_new_env(make_async):
    batch = make_async([Game], "same_step", recycle_after=1)
    batch.reset()
    pid, env = batch.envs[0].pid, batch.envs[0]
    batch.send(["end"])
    hint, tools, slow = env.call("give_hint", "north"), env.ref("tools"), env.apply(id)
    batch.seed([5])
    assert hint.result() == 0 and tools.result().call_sync("copy") == [0] and slow.result()
    step = batch.recv()
    assert (step.final_obs, step.was_reset[0]) == ((1,), True) and env.pid != pid
    assert batch.step(["go"]).env_infos == [{"hint": "north"}]
    assert batch.step(["end"]).infos["seed"] == [5]
    with pytest.raises(ClosedError, match="reference ended"):
        tools.result().call_sync("copy")


def test_a_reference_behind_an_ending_has_ended(make_async):
    batch = make_async([Game], "same_step", recycle_after=1)
    batch.reset()
    tools = batch.envs[0].ref_sync("tools")
    batch.send(["end"])
    with pytest.raises(ClosedError, match="reference ended"):
        tools.call_sync("copy")
    assert batch.recv().final_obs == (1,)


def test_a_long_command_is_not_cut_short_by_a_recycling(make_async, monkeypatch):
    monkeypatch.setattr("remoteobj._workers.shutdown.FINISH_SECONDS", 0.01)
    batch = make_async([Game])
    slow = batch.envs[0].apply(lambda _: time.sleep(0.3) or "done")
    batch.recycle()
    assert slow.result() == "done"


class SlowToBuildAgain(Game):
    def __init__(self, built):
        super().__init__()
        with built.open("a") as file:
            file.write("x")
        time.sleep(0.4 if built.read_text() == "xx" else 0)


@pytest.mark.posix
@pytest.mark.parametrize("how", ["close", "restore"])
def test_a_future_behind_a_recycling_gets_its_turn(closing, monkeypatch, tmp_path, how):
    monkeypatch.setattr("remoteobj._workers.shutdown.FINISH_SECONDS", 0.2)
    factory = partial(SlowToBuildAgain, built := tmp_path / "built")
    batch = closing(AsyncBatch([factory], "same_step", recycle_after=1))
    batch.reset()
    snapshot = batch.snapshot()
    batch.send(["end"])
    behind = batch.envs[0].call("give_hint", "north")
    if how == "restore":
        assert eventually(lambda: behind.done() or built.read_text() == "xx")
    batch.close() if how == "close" else batch.restore(snapshot)
    assert behind.result() == 0


@pytest.mark.filterwarnings("error")
def test_a_warning_of_the_step_that_recycles_is_raised(make_async):
    class Warns(Game):
        def step(self, action):
            warnings.warn("the end", stacklevel=1)
            return super().step(action)

    with warnings.catch_warnings(action="default"):  # The worker itself is not to raise it.
        batch = make_async([Warns], "same_step", recycle_after=1, backend=ProcessBackend())
    batch.reset()
    with pytest.raises(UserWarning, match="the end"):
        batch.step(["end"])


def test_a_load_that_the_env_lacks_ends_no_episode(make_async):
    batch = make_async([Game], recycle_after=1)
    batch.reset()
    with pytest.raises(AttributeError):
        batch.call("load", "game")
    assert batch.step(["go"]).obs.tolist() == [1]


def test_a_neighbours_error_loses_no_ending(make_async):
    batch = make_async([Game] * 2, "same_step", workers=1, recycle_after=1)
    batch.reset()
    with pytest.raises(KeyError):
        batch.step(["end", partial(raise_, KeyError())])
    assert batch.last.final_obs == (1, None)
    assert batch.step(["go", "go"]).obs.tolist() == [1, 1]


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_future_at_every_step_does_not_put_a_recycling_off(make_async, mode):
    batch, futures = make_async([Game], mode, recycle_after=2), []
    batch.reset()
    for _ in range(8):
        futures.append(batch.envs[0].apply(lambda _: os.getpid()))
        batch.step(["end"])
    assert len({future.result() for future in futures}) == (2 if mode == "next_step" else 4)


def test_envs_that_never_end_together_are_reported_once(make_async, caplog):
    batch = make_async([Game] * 2, "same_step", workers=1, recycle_after=2)
    batch.reset()
    pid = batch.envs[0].pid
    for _ in range(60):
        batch.step(["end", "go"])
    (message,) = caplog.messages
    assert "envs 0, 1 is long overdue" in message and "reset()" in message
    batch.reset()
    assert batch.envs[0].pid != pid


@pytest.mark.parametrize("how", ["astep", "arecycle"])
def test_the_event_loop_goes_on_while_envs_close(make_async, tmp_path, how):
    batch = make_async([partial(SlowToClose, tmp_path / "go")], "same_step", recycle_after=1)
    batch.reset()

    async def main():
        work = asyncio.create_task(batch.astep(["end"]) if how == "astep" else batch.arecycle())
        while not (tmp_path / "go.started").exists():
            await asyncio.sleep(0.005)
        behind = asyncio.create_task(batch.acall("give_hint", "north"))
        await asyncio.sleep(0.02)
        assert not work.done() and not behind.done()
        (tmp_path / "go").touch()
        await asyncio.gather(work, behind)

    asyncio.run(main())
    assert batch.get("hint") == ["north"]


@pytest.mark.parametrize("fault", [partial(raise_, KeyError()), kill_self], ids=["error", "death"])
def test_recv_raises_a_failure_before_the_steps_that_are_ready(make_async, fault):
    batch = make_async([Game] * 3, workers=None)
    batch.reset()
    batch.send(["go", "go", fault])
    batch[:2].hasattr("time")
    batch.envs[2].hasattr("time").exception()
    with pytest.raises(WorkerDied if fault is kill_self else KeyError):
        batch.recv(1)
    assert batch.recv().ids.tolist() == [0, 1]


@pytest.mark.parametrize("how", ["recycle_after", "recycle", "crash"])
def test_a_rebuilt_env_does_not_repeat_the_levels_of_its_factory(make_async, how):
    options = {"recycle_after": 1} if how == "recycle_after" else {"on_crash": "restart"}
    batch, levels = make_async([Game], **options), set()
    for _ in range(4):
        levels.update(batch.reset().infos["level"])
        if how != "recycle_after":
            batch.recycle() if how == "recycle" else batch.step([kill_self])
    assert len(levels) == 4


@pytest.mark.posix
@pytest.mark.parametrize("seed", [None, 0])
def test_copies_of_one_env_get_seeds_of_their_own_when_rebuilt(closing, seed):
    batch = closing(AsyncBatch([Game] * 3))
    batch.reset(seed=seed)
    batch.restore(batch[0].snapshot())
    batch.recycle()
    assert len(set(batch.reset().infos["level"])) == 3


@pytest.mark.filterwarnings("error")
def test_a_rebuilt_env_that_takes_no_seed_is_reported_once(make_async, caplog):
    class Fixed(Game):
        def reset(self):
            return super().reset()

    batch = make_async([Fixed] * 2, recycle_after=1)
    for _ in range(3):
        batch.reset()
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "takes no seed" in record.message


@pytest.mark.posix
def test_a_restart_that_finds_no_descriptors_is_tried_again(closing, monkeypatch):
    batch = closing(AsyncBatch([Game], on_crash="restart"))
    batch.reset()
    batch.envs[0].apply(kill_self).exception()
    assert eventually(lambda: not batch.envs[0].alive)
    with monkeypatch.context() as patch:
        patch.setattr("os.pipe", partial(raise_, OSError("too many open files")))
        with pytest.raises(OSError, match="too many"):
            batch.step(["go"])
    assert batch.step(["go"]).crashed[0]
