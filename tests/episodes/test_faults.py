"""Errors, crashes and Ctrl-C lose no game, and play none twice."""

import asyncio
import itertools
import signal
from functools import partial

import pytest

from remoteobj import AsyncBatch, Episodes, SyncBatch, WorkerDied
from tests.episodes.support import Quest, by_number, game_of, go_on, pickled, policy
from tests.support.compare import assert_same, fields
from tests.workers.test_interrupts import STRIDE, interrupted_everywhere


def undisturbed(games, envs=1):
    with SyncBatch([Quest] * envs) as batch:
        return by_number(Episodes(batch, games=games, seed=0).play(policy))


@pytest.mark.shared_workers
def test_the_next_step_finishes_one_in_which_an_env_raised(make_batch):
    batch = make_batch([Quest] * 3)
    episodes = Episodes(batch, games=[1, 3, 3, 3], seed=0)
    episodes.reset()
    before = episodes.state_dict()
    with pytest.raises(ValueError, match="no such move"):
        episodes.step([1, "no such move", 1])
    assert episodes.state_dict() == before and episodes.ended == []

    step = episodes.step([2, 2, 2])
    with SyncBatch([Quest] * 3) as other:
        expected = Episodes(other, games=[1, 3, 3, 3], seed=0)
        expected.reset()
        assert_same(fields(step), fields(expected.step([1, 2, 1])))
        assert episodes.ended == expected.ended and episodes.running == expected.running
        assert batch.get("log") == other.get("log")


def test_a_game_that_fails_to_load_is_tried_again(make_batch):
    batch = make_batch([Quest] * 2)
    queue = [2, 2, 3, 4, 1]
    episodes = Episodes(batch, games=lambda number: queue.pop(0), seed=0, count=5)
    played = []
    for missing in 2, 4:
        batch.set("missing", {missing})
        with pytest.raises(FileNotFoundError) as caught:
            played.extend(episodes.play(policy))
        assert f"(the game {missing})" in caught.value.__notes__[-1]
    batch.set("missing", set())
    played.extend(episodes.play(policy))
    assert by_number(played) == undisturbed([2, 2, 3, 4, 1])


def test_a_state_keeps_the_games_that_an_unfinished_step_has_drawn():
    queue = [1, 1, 3, 4]
    arguments = {"games": lambda number: queue.pop(0), "seed": 0, "count": 4}
    with SyncBatch([Quest] * 2) as batch:
        episodes = Episodes(batch, **arguments)
        step = episodes.reset()
        batch.apply(lambda env: env.missing.add(4))
        with pytest.raises(FileNotFoundError):
            episodes.step(policy(step))
    with SyncBatch([Quest] * 2) as batch:
        resumed = Episodes(batch, **arguments)
        resumed.load_state_dict(pickled(episodes.state_dict()))
        assert by_number(resumed.play(policy)) == undisturbed([1, 1, 3, 4])


def test_a_game_that_can_never_be_loaded_is_replaced_by_way_of_the_state():
    games = [1, 9]
    with SyncBatch([Quest]) as batch:
        batch.set("missing", {9})
        episodes = Episodes(batch, games=lambda number: games[number], seed=0, count=2)
        with pytest.raises(FileNotFoundError):
            list(episodes.play(policy))
        games[1] = 2
        episodes.load_state_dict(episodes.state_dict() | {"upcoming": []})
        assert by_number(episodes.play(policy)) == undisturbed([1, 2])


@pytest.mark.posix
def test_an_env_that_a_signal_handler_stops_in_mid_step_is_replayed():
    class Alarmed(Quest):
        def step(self, action):
            result = super().step(action)
            if self.log.count(("step", 4)) == 1 and action == 4:
                signal.raise_signal(signal.SIGUSR1)
            return result

    def handler(number, frame):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with SyncBatch([Alarmed]) as batch:
            episodes = Episodes(batch)
            episodes.reset()
            episodes.step([1])
            with pytest.raises(TimeoutError):
                episodes.step([4])
            assert episodes.step([4]).infos["time"] == [2]
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_reset_reports_the_episodes_that_an_unfinished_step_has_ended(make_batch):
    episodes = Episodes(make_batch([Quest] * 2), games=[1, 3, 3])
    episodes.reset()
    with pytest.raises(ValueError):
        episodes.step([1, "no such move"])
    assert episodes.reset().infos["time"] == [0, 0]
    assert [(each.number, each.actions) for each in episodes.ended] == [(0, [1])]
    assert [each.number for each in episodes.running] == [2, 1]


def test_an_error_can_truncate_its_episode(make_batch):
    episodes = Episodes(make_batch([Quest], on_error="truncate"), games=[3, 3])
    episodes.reset()
    episodes.step([1])
    step = episodes.step(["no such move"])
    assert isinstance(step.errors[0], ValueError) and step.was_reset[0]
    (ended,) = episodes.ended
    assert (ended.actions, ended.truncated, ended.crashed) == ([1], True, False)


@pytest.mark.contract
def test_games_that_crash_or_hang_are_crashed_episodes(make_async):
    games = ["crash in load", "crash in reset", 2, "crash in step", "hang", 3, "crash in load"]
    batch = make_async([Quest] * 2, workers=None, on_crash="restart", timeout=2)
    played = by_number(Episodes(batch, games=games, seed=0).play(policy))
    assert [each["game"] for each in played] == games
    assert [each["length"] for each in played] == [0, 0, 2, 1, 0, 3, 0]
    for each in played:
        assert each["crashed"] == each["truncated"] == isinstance(each["game"], str)


def test_in_a_shared_worker_only_the_game_that_crashes_its_start_is_blamed(make_async):
    games = [2, "crash in reset", 2, "crash in load", 2]
    episodes = Episodes(make_async([Quest] * 3, workers=1, on_crash="restart"), games=games, seed=0)
    played = by_number(episodes.play(policy))
    assert [each["crashed"] for each in played] == [False, True, False, True, False]
    assert played[::2] == undisturbed([2] * 5)[::2]


def test_a_crash_cuts_short_the_other_episodes_of_its_worker(make_async):
    batch = make_async([Quest] * 2, workers=1, on_crash="restart")
    played = by_number(Episodes(batch, games=[1, 5, "crash in load", 2]).play(policy))
    outcomes = [(each["length"], each["crashed"]) for each in played]
    assert outcomes == [(1, False), (1, True), (0, True), (2, False)]


def test_an_env_whose_only_game_crashes_at_its_start_has_no_row(make_async):
    episodes = Episodes(make_async([Quest] * 2, on_crash="restart"), games=["crash in load", 1])
    assert episodes.reset().ids.tolist() == [1]
    assert [each.number for each in episodes.ended] == [0]
    assert episodes.step([0]).dones.all() and episodes.done

    episodes = Episodes(make_async([Quest], on_crash="restart"), games=["crash in load"])
    assert [each.crashed for each in episodes.play(policy)] == [True]


def test_endless_crashes_are_given_up_and_still_reported(make_async):
    games = ["crash in reset"] * 3 + [1]
    episodes = Episodes(make_async([Quest], on_crash="restart", max_restarts=2), games=games)
    with pytest.raises(WorkerDied):
        episodes.reset()
    assert [each["crashed"] for each in by_number(episodes.play(policy))] == [True] * 3 + [False]


def test_after_a_lost_worker_is_recycled_its_episodes_are_replayed(make_async):
    batch = make_async([Quest] * 2)
    episodes = Episodes(batch, games=[4, 4, 4], seed=0)
    step = episodes.step(policy(episodes.reset()))
    with pytest.raises(WorkerDied):
        batch[1].call("_crash_if", True)
    with pytest.raises(WorkerDied):
        episodes.step(policy(step))
    batch[1].recycle()
    step = episodes.step(policy(step))
    batch.recycle()
    assert by_number(episodes.play(policy)) == undisturbed([4, 4, 4])


def test_recycle_after_changes_nothing(make_async):
    batch = make_async([Quest] * 2, recycle_after=1)
    first_pids = batch.stats().pids
    assert by_number(Episodes(batch, games=[2] * 5, seed=0).play(policy)) == undisturbed([2] * 5)
    assert (batch.stats().pids != first_pids).all()


def test_envs_that_were_used_for_something_else_are_noticed_and_can_be_brought_back(make_batch):
    batch = make_batch([Quest] * 2)
    episodes = Episodes(batch, games=[4, 4, 4], seed=0)
    step = episodes.step(policy(episodes.reset()))
    assert len(list(Episodes(batch[1], games=[2, 2]).play(policy))) == 2
    with pytest.raises(RuntimeError, match="env 1 was stepped, reset or restored"):
        episodes.step(policy(step))
    episodes.load_state_dict(episodes.state_dict())
    assert by_number(episodes.play(policy)) == undisturbed([4, 4, 4])


def test_a_cancelled_step_is_finished_by_the_next(make_async):
    async def play():
        ended = []
        step = await episodes.areset()
        for turns in itertools.cycle([1, 2, 3, 5, 8]):
            task = asyncio.ensure_future(episodes.astep(policy(step)))
            await asyncio.sleep(0)
            if not task.done():
                with pytest.raises(RuntimeError, match="in the middle of another call"):
                    await episodes.astep(policy(step))
            for _ in range(turns):
                await asyncio.sleep(0)
            if task.cancel():
                await asyncio.wait([task])
                task = asyncio.ensure_future(episodes.astep(policy(step)))
            step = await task
            ended += episodes.ended
            if episodes.done:
                return ended

    games = [game_of(number) for number in range(12)]
    episodes = Episodes(make_async([Quest] * 2), games=games, seed=0)
    assert by_number(asyncio.run(play())) == undisturbed(games)


LAYOUTS = {
    "shared": partial(AsyncBatch, workers=1),
    "sync": SyncBatch,
    "caller": partial(AsyncBatch, use_caller=True),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.timeout(900 if STRIDE == 1 else 120)
class TestCtrlCAtEveryPoint:
    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("lengths", [(1, 3), (3, 3)], ids=["an ending", "no ending"])
    def test_step(self, layout, lengths):
        def begin():
            run["episodes"] = Episodes(batch, games=[*lengths, 2], seed=0)
            run["step"] = None
            batch.set("log", [])
            run["episodes"].reset()

        def work():
            run["step"] = run["episodes"].step([1, 2])

        def outcome():
            episodes = run["episodes"]
            seen = fields(run["step"]), list(map(vars, episodes.ended))
            return seen, go_on(episodes, run["step"], 3)

        def steps_in_workers():
            logs = batch.get("log")[{"shared": 0, "caller": 1, "sync": 2}[layout] :]
            return [[entry for entry in log if entry[0] == "step"] for log in logs]

        run = {}
        with LAYOUTS[layout]([Quest] * 2) as batch:
            begin()
            state = run["episodes"].state_dict()["envs"]
            work()
            expected = outcome(), steps_in_workers()
            begin()
            for _ in interrupted_everywhere(work, stride=STRIDE):
                if run["step"] is None:  # Unless the interrupt landed in a finalizer.
                    now = run["episodes"].state_dict()["envs"]
                    assert [env["episode"] for env in now] == [env["episode"] for env in state]
                    work()
                assert_same((outcome(), steps_in_workers()), expected)
                begin()

    @pytest.mark.parametrize("layout", ["shared", "sync"])
    def test_play_with_every_call_interrupted_a_little_later(self, layout):
        """So the interrupts also land in the work of finishing what was interrupted."""

        def work():
            for episode in episodes.play(policy):
                played[10**9 :] = [episode]  # Unlike `append`, this is no point for Ctrl-C.

        def next_game(number):
            asked[:] = [*asked, number]
            return 1 + number % 3

        played = []
        asked = []
        count = 60 if STRIDE > 1 else 900
        with LAYOUTS[layout]([Quest] * 2) as batch:
            episodes = Episodes(batch, games=next_game, seed=0, count=count)
            assert len(list(interrupted_everywhere(work, stride=STRIDE))) > 50
        assert asked == list(range(count))
        assert by_number(played) == undisturbed([1 + number % 3 for number in range(count)])

    @pytest.mark.parametrize("name", ["reset", "load_state_dict"])
    def test_beginning(self, name):
        def work():
            if name == "reset":
                run["episodes"].reset()
            else:
                run["episodes"].load_state_dict(state)

        games = [2, 3, 1]
        with AsyncBatch([Quest] * 2, workers=1) as batch:
            saved = Episodes(batch, games=games, seed=0)
            saved.step(policy(saved.reset()))
            state = saved.state_dict()
            expected = undisturbed(games)
            run = {"episodes": Episodes(batch, games=games, seed=0)}
            for _ in interrupted_everywhere(work, stride=STRIDE):
                work()
                assert by_number(run["episodes"].play(policy)) == expected
                run["episodes"] = Episodes(batch, games=games, seed=0)
