"""`state_dict` and `load_state_dict`."""

import gc
import logging
import pickle
import pickletools
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from remoteobj import Episodes, SyncBatch
from tests.episodes.support import Quest, by_number, game_of, go_on, pickled, policy
from tests.support.compare import assert_same, fields

SAMPLES = Path(__file__).with_name("samples")


class Moody(Quest):
    """It differs from a `Quest` in the way that its mood says."""

    def __init__(self, mood):
        super().__init__()
        self.mood = mood

    def step(self, action):
        if self.mood == "refuses" and self.time == 1:
            self.mood = None
            raise ValueError("no such move")
        obs, reward, done, truncated, info = super().step(action)
        obs += self.mood == "observation"
        return obs, reward + (self.mood == "reward"), done or self.mood == "ends", truncated, info


class NeedsGame(Quest):
    def use_language(self, language):
        assert not self.log, "the language must be chosen before any game"

    def set_level(self, level):
        assert self.log, "no game is loaded"
        self.level = level


def run_with_settings(batch, episodes, step, times):
    """Play, with settings of each kind. Yield the time and the step before each step."""
    for time in times:
        yield time, step
        if time % 3 == 1:
            batch.broadcast("add_bonus", time)
        if time % 4 == 2:
            batch.call_each("set_level", [time, -time, 0])
        if time == 5:
            batch.envs[batch.ids[1]].set("level", 77)  # Nobody waits for this one.
        step = episodes.step(policy(step))


@pytest.mark.contract
@pytest.mark.shared_workers
def test_a_run_resumes_at_any_step_with_its_settings_in_their_places(make_batch):
    batch = make_batch([Quest] * 3)
    batch.broadcast("add_bonus", 100)
    episodes = Episodes(batch, games=game_of, options=lambda number: {"n": number}, count=8)
    seen = {}
    states = {}
    for time, step in run_with_settings(batch, episodes, episodes.reset(), range(17)):
        if time:
            seen[time] = fields(step)
            states[time] = pickled(episodes.state_dict())
    assert episodes.done

    for start, state in states.items():
        with SyncBatch([Quest] * 3) as other:
            if start % 2:  # As a script does that runs from its top again.
                other.broadcast("add_bonus", 100)
            resumed = Episodes(other, games=game_of, options=lambda n: {"n": n}, count=8)
            step = resumed.load_state_dict(state)
            for time, later in run_with_settings(other, resumed, step, range(start, 17)):
                assert_same(fields(later), seen[time])
                assert_same(resumed.state_dict(), states[time])
            assert other.get("bonus") == batch.get("bonus")
            assert other.get("level") == batch.get("level")


def test_a_view_resumes_in_envs_with_other_ids(make_batch):
    with SyncBatch([Quest] * 2) as batch:
        episodes = Episodes(batch, games=game_of, seed=1)
        episodes.reset()
        batch.set("level", 3)
        step = episodes.step([1, 1])
        state = episodes.state_dict()
        expected = [each[0]["obs"] for each in go_on(episodes, step, 9)]
    other = make_batch([Quest] * 3)
    resumed = Episodes(other[1:], games=game_of)
    step = resumed.load_state_dict(state)
    assert_same([each[0]["obs"] for each in go_on(resumed, step, 9)], expected)
    assert other.get("level") == [0, 3, 3]


def test_settings_come_before_or_after_the_first_game_as_they_did():
    episodes = None
    for level in range(3):
        with SyncBatch([NeedsGame]) as batch:
            state = episodes and pickled(episodes.state_dict())
            episodes = Episodes(batch, games=game_of, seed=0)
            if state:
                step = episodes.load_state_dict(state)
            else:
                batch.broadcast("use_language", "fr")
                step = episodes.reset()
            assert batch.get("level") == [level]
            batch.broadcast("set_level", level + 1)
            go_on(episodes, step, 13)


def test_a_game_that_was_loaded_through_the_batch_comes_back():
    with SyncBatch([Quest] * 2) as batch:
        batch.load([5, 6])
        episodes = Episodes(batch)
        step = episodes.step(policy(episodes.reset()))
    with SyncBatch([Quest] * 2) as batch:
        assert_same(fields(Episodes(batch).load_state_dict(episodes.state_dict())), fields(step))
        assert batch.get("game") == [5, 6]


def test_settings_in_mid_episode_outlast_the_batch_s_own_memory_of_them():
    with SyncBatch([Quest]) as batch:
        episodes = Episodes(batch, games=[2000])
        episodes.reset()
        for level in range(1100):
            batch.set("level", level)
            step = episodes.step([0])
    with SyncBatch([Quest]) as batch:
        resumed = Episodes(batch, games=[2000])
        assert_same(resumed.load_state_dict(episodes.state_dict()).obs, step.obs)


def test_play_resumes_with_the_episodes_that_it_had_yet_to_yield():
    games = [2] * 7
    played = []
    with SyncBatch([Quest] * 3) as batch:
        state = Episodes(batch, games=games, seed=0).state_dict()  # Before any reset.
        expected = list(Episodes(batch, games=games, seed=0).play(policy))
    for _ in range(8):
        with SyncBatch([Quest] * 3) as batch:
            episodes = Episodes(batch, games=games)
            episodes.load_state_dict(state)
            for episode in episodes.play(policy):
                played.append(episode)
                state = pickled(episodes.state_dict())
                break
    assert played == expected


def test_a_finished_run_goes_on_if_it_is_given_more_games():
    with SyncBatch([Quest] * 2) as batch:
        episodes = Episodes(batch, games=[2], seed=0)
        played = list(episodes.play(policy))
        longer = Episodes(batch, games=[2, 3, 4])
        longer.load_state_dict(episodes.state_dict())
        played += longer.play(policy)
        assert by_number(played) == by_number(Episodes(batch, games=[2, 3, 4], seed=0).play(policy))


@pytest.mark.parametrize(
    ("mood", "reason"),
    [
        ("observation", "observation after 2 steps"),
        ("reward", "total reward after 2 steps"),
        ("ends", "ended at step 1"),
        ("refuses", "step 2 raised ValueError"),
    ],
)
def test_an_env_that_does_not_repeat_its_episode_is_named(make_batch, caplog, mood, reason):
    with SyncBatch([Quest] * 2) as batch:
        batch.broadcast("add_bonus", 1)
        episodes = Episodes(batch, games=[5, 5], seed=0)
        first = episodes.reset()
        episodes.step([1, 1])
        saved = episodes.step([2, 2])
    state = episodes.state_dict()

    other = make_batch([Quest, lambda: Moody(mood)])
    resumed = Episodes(other, games=[5, 5])
    with pytest.raises(RuntimeError, match=f"env 1 did not repeat.*{reason}.*strict=False"):
        resumed.load_state_dict(state)
    other.apply(lambda env: setattr(env, "mood", mood))
    with caplog.at_level(logging.WARNING):
        step = resumed.load_state_dict(state, strict=False)
    assert "episode 1 begins again" in caplog.text
    assert step.was_reset.tolist() == [False, True]
    assert_same(step.obs, np.stack([saved.obs[0], first.obs[1]]))
    assert [(each.number, each.length) for each in resumed.running] == [(0, 2), (1, 0)]
    assert other.get("bonus") == [1, 1]


def test_what_the_user_does_to_a_result_does_not_reach_the_state(make_batch):
    batch = make_batch([Quest] * 2)
    episodes = Episodes(batch, seed=0)
    episodes.reset()
    episodes.step([0, 0]).obs[:] = -1
    batch.close()
    with SyncBatch([Quest] * 2) as other:
        assert Episodes(other).load_state_dict(episodes.state_dict()).obs[:, 0].tolist() == [1, 1]


def test_neither_the_state_nor_the_memory_grows_with_the_run():
    def sizes_after(steps):
        for _ in range(steps):
            episodes.step([1, 1])
            batch.apply(lambda env: env.log.clear())
        gc.collect()  # This also empties Python's lists of free tuples and dicts.
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*_episodes*")])
        return len(pickle.dumps(episodes.state_dict())), len(ours.traces)

    with SyncBatch([Quest] * 2) as batch:
        episodes = Episodes(batch, games=lambda number: 3, seed=0)
        episodes.reset()
        tracemalloc.start()
        try:
            early_bytes, early_objects = sizes_after(31)
            late_bytes, late_objects = sizes_after(300)
        finally:
            tracemalloc.stop()
    assert late_bytes < early_bytes + 20 < 1000
    assert late_objects < early_objects + 50


def test_bad_states_are_refused_before_anything_is_sent():
    games = [2, 3, 4]
    with SyncBatch([Quest] * 2) as batch:
        batch.set("level", 1)
        episodes = Episodes(batch, games=games)
        episodes.reset()
    state = episodes.state_dict()

    with SyncBatch([Quest] * 3) as batch:
        view = batch[:2]
        for envs, arguments, given, error, message in [
            (batch, {"games": games}, state, ValueError, "of 2 envs, and this batch has 3"),
            (view, {"games": games}, state | {"format": 2}, ValueError, "upgrade remoteobj"),
            (view, {"games": games}, {"episodes": state}, ValueError, "no format number"),
            (view, {"games": games}, "state.pickle", TypeError, "expected the dict"),
            (view, {"games": games}, state | {"envs": [{}, {}]}, ValueError, "damaged"),
            (view, {}, state, ValueError, "saved with a sequence or function as games="),
            (view, {"games": games, "seed": abs}, state, ValueError, "without a sequence.*seed="),
            (view, {"games": games[:1]}, state, ValueError, "has begun 2 episodes"),
            (view, {"games": games[::-1]}, state, ValueError, "in the same order"),
        ]:
            with pytest.raises(error, match=message):
                Episodes(envs, **arguments).load_state_dict(given)
        assert batch.get("log") == [[]] * 3 and batch.get("level") == [0] * 3


def sample_run(batch):
    """Up to the state that samples/format-1.pickle has. It has something in each of its fields."""
    batch.broadcast("add_bonus", 3)
    episodes = Episodes(batch, games=sample_game, options=lambda number: {"n": number}, seed=7)
    episodes.reset()
    batch.set("level", 2)
    next(episodes.play(lambda step: [1, 2, 3]))
    batch.apply(lambda env: env.missing.add(9))
    with pytest.raises(FileNotFoundError):
        episodes.step([4, 5, 6])
    batch.apply(lambda env: env.missing.clear())
    return episodes


def sample_game(number):
    return [2, 2, 3, 4, 4, 9][number % 6]


def test_the_saved_sample_still_resumes():
    data = (SAMPLES / "format-1.pickle").read_bytes()
    assert not any("remoteobj" in str(argument) for _, argument, _ in pickletools.genops(data))
    state = pickle.loads(data)
    assert state["upcoming"] and state["unreported"] and state["envs"][0]["ending"]

    def play_on(episodes):
        playing = episodes.play(lambda step: [4, 5, 6])
        return [next(playing) for _ in range(8)]

    with SyncBatch([Quest] * 3) as batch:
        episodes = sample_run(batch)
        assert_same(episodes.state_dict(), state)
        expected = play_on(episodes)
    with SyncBatch([Quest] * 3) as batch:
        resumed = Episodes(batch, games=sample_game, options=lambda number: {"n": number})
        resumed.load_state_dict(state)
        assert play_on(resumed) == expected
