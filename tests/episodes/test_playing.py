"""Which episodes are played, and what the user is told of them."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import textworld
from textworld.envs.wrappers import Filter, GenericEnvironment, Limit

from remoteobj import Episode, Episodes, SyncBatch
from tests.episodes.support import Quest, by_number, game_of, policy
from tests.support.compare import assert_same, fields
from tests.support.envs import Echo, Recorder, echoes


@pytest.mark.contract
@pytest.mark.shared_workers
def test_each_game_is_played_once_with_the_same_results_in_any_number_of_envs(make_batch):
    games = [game_of(number) for number in range(11)]
    batch = make_batch([Quest] * 3)
    played = list(Episodes(batch, games=games, seed=5).play(policy))

    assert sorted((each.number, each.game, each.length) for each in played) == [
        (number, game, game) for number, game in enumerate(games)
    ]
    for env, log in enumerate(batch.get("log")):
        expected = []
        for each in played:
            if each.env == env:
                expected += [("load", each.game), ("reset", each.seed, None)]
                expected += [("step", action) for action in each.actions]
        assert log == expected
    with SyncBatch([Quest]) as one:
        assert by_number(Episodes(one, games=games, seed=5).play(policy)) == by_number(played)


def test_an_episode_says_what_its_env_did():
    with SyncBatch([Quest]) as batch:
        (episode,) = Episodes(batch, games=[(2, 1)], options=[{"a": 1}], seed=[9]).play(policy)
    env = Quest()
    env.load(2, 1)
    env.reset(seed=9, options={"a": 1})
    total = sum(env.step(action)[1] for action in episode.actions)
    assert episode == Episode(
        0, 0, (2, 1), {"a": 1}, 9, episode.actions, 3, total, True, False, False, {"time": 3}
    )


def test_envs_that_end_together_take_numbers_in_the_order_of_their_ids(make_batch):
    batch = make_batch([Quest] * 4)
    episodes = Episodes(batch[[3, 0, 2]], games=[1, 2, 1, 5, 5])
    assert episodes.running == [None] * 3 and not episodes.done
    assert episodes.reset().ids.tolist() == [3, 0, 2]
    assert [(each.env, each.number) for each in episodes.running] == [(3, 2), (0, 0), (2, 1)]

    assert episodes.step([7, 8, 9]).was_reset.tolist() == [True, True, False]
    assert [(each.number, each.actions) for each in episodes.ended] == [(0, [8]), (2, [7])]
    assert [(each.number, each.actions) for each in episodes.running] == [
        (4, []),
        (3, []),
        (1, [9]),
    ]
    assert batch.get("log")[1] == []


@pytest.mark.parametrize("with_reward", [True, False])
def test_an_env_with_no_episode_left_is_replayed_as_by_a_batch(make_batch, with_reward):
    batch = make_batch([Quest] * 2, replay_rewards=with_reward)
    episodes = Episodes(batch, games=[1, 3], seed=[1, 2])
    with SyncBatch([Quest] * 2, replay_rewards=with_reward) as plain:
        plain.load([1, 3])
        assert_same(tuple(episodes.reset()), tuple(plain.reset(seed=[1, 2])))
        for time in range(1, 6):
            assert_same(fields(episodes.step([4, 4])), fields(plain.step([4, 4])))
            assert episodes.done == (time >= 3)
            assert [each is None for each in episodes.running] == [True, time >= 3]
            assert len(episodes.ended) == (time in (1, 3))
    with pytest.raises(RuntimeError, match="make a new Episodes"):
        episodes.reset()


def test_with_fewer_episodes_than_envs_only_that_many_are_used(make_batch):
    batch = make_batch([Quest] * 3)
    episodes = Episodes(batch, count=2)
    assert episodes.reset().ids.tolist() == [0, 1]
    assert [each.env for each in episodes.play(policy)] == [0, 1]
    assert batch.get("log")[2] == []


def test_functions_are_asked_once_as_each_episode_begins():
    asked = []
    options = {}

    def next_options(number):
        asked.append(number)
        options["number"] = number  # The same dict each time.
        return options

    with SyncBatch([Quest] * 2) as batch:
        episodes = Episodes(batch, games=game_of, options=next_options, seed=lambda n: n // 2)
        assert asked == []
        step = episodes.reset()
        ended = []
        for _ in range(12):
            step = episodes.step(policy(step))
            ended += episodes.ended
            assert asked == list(range(len(ended) + 2))
    assert len(ended) > 4
    for each in ended:
        assert (each.options, each.seed) == ({"number": each.number}, each.number // 2)


def test_seeds_differ_between_episodes_and_runs():
    def seeds(seed):
        with SyncBatch([lambda: Echo(length=1)] * 10) as batch:
            episodes = Episodes(batch, seed=seed, count=100)
            return [each.seed for each in episodes.play(lambda step: [0] * 10)]

    runs = [seeds(0), seeds(1), seeds(None), seeds(None)]
    assert all(len(set(run)) == 100 and min(run) > 0 and max(run) < 2**31 for run in runs)
    assert len({tuple(run) for run in runs}) == 4
    assert not set(runs[0]) & set(runs[1])
    assert seeds(np.int64(0)) == runs[0]


@pytest.mark.parametrize("form", ["array", "list", "dict"])
def test_later_changes_to_actions_do_not_reach_the_record(form):
    moves = np.zeros((2, 3))
    actions = {"array": moves, "list": list(moves), "dict": {"move": moves}}[form]

    def recorded(actions):
        return [(each["move"] if form == "dict" else each).tolist() for each in actions]

    with SyncBatch([lambda: Recorder(None)] * 2) as batch:
        episodes = Episodes(batch)
        episodes.reset()
        for _ in range(2):
            episodes.step(actions)
            moves += 1
        shown = episodes.running[1].actions
        assert recorded(shown) == [[0, 0, 0], [1, 1, 1]]
        (shown[0]["move"] if form == "dict" else shown[0])[:] = 9
        episodes.step(actions)
    assert len(shown) == 2
    saved = episodes.state_dict()["envs"][1]["episode"]["actions"]
    assert recorded(saved) == [[0, 0, 0], [1, 1, 1], [2, 2, 2]]


def test_play_goes_on_after_its_loop_was_left():
    with SyncBatch([Quest] * 3) as batch:
        episodes = Episodes(batch, games=[2] * 7)
        numbers = [next(episodes.play(policy)).number for _ in range(7)]
        assert numbers == list(range(7))
        assert list(episodes.play(policy)) == []


def test_a_second_reset_begins_the_running_episodes_again():
    with SyncBatch([Quest] * 2) as batch:
        episodes = Episodes(batch, games=[1, 3, 3], seed=0)
        first = episodes.reset()
        episodes.step([1, 1])
        assert_same(episodes.reset().obs[1], first.obs[1])
        assert [(each.number, each.length) for each in episodes.running] == [(2, 0), (1, 0)]


@pytest.mark.contract
def test_views_play_independently_in_tasks(make_batch):
    async def play(view):
        episodes = Episodes(view, games=game_of, seed=0, count=6)
        ended = []
        step = await episodes.areset()
        while not episodes.done:
            step = await episodes.astep(policy(step))
            ended += episodes.ended
        return by_number(ended)

    async def main():
        return await asyncio.gather(play(batch[:2]), play(batch[2]))

    batch = make_batch([Quest] * 3)
    expected = by_number(Episodes(batch, games=game_of, seed=0, count=6).play(policy))
    assert asyncio.run(main()) == [expected] * 2


def test_textworld_has_its_score_as_the_total(make_batch, games):
    def make():
        infos = textworld.EnvInfos(policy_commands=True, won=True)
        return Filter(Limit(GenericEnvironment(infos), 4))

    def follow_the_plan(step):
        return [(plan or ["look"])[0] for plan in step.infos["policy_commands"]]

    episodes = Episodes(make_batch([make] * 2), games=games, seed=0)
    played = sorted(episodes.play(follow_the_plan), key=lambda each: each.number)
    assert [each.game for each in played] == games
    assert [(each.total_reward, each.length) for each in played] == [(1, 3), (1, 2), (0, 4)]
    for each in played:
        assert each.info["won"] == each.terminated != each.truncated


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"games": "a.z8"}, TypeError, "games must be a sequence"),
        ({"games": Path("a.z8")}, TypeError, "games=lambda number"),
        ({"games": {1, 2}}, TypeError, "in a list"),
        ({"games": iter([1, 2])}, TypeError, "in a list"),
        ({"games": []}, ValueError, "no episode to play"),
        ({"games": [1, 2], "seed": [1]}, ValueError, "games has 2, seed has 1"),
        ({"games": [1, 2], "count": 3}, ValueError, "count is 3"),
        ({"options": {"a": 1}}, TypeError, "options=lambda number"),
        ({"options": [{}, 5]}, TypeError, "options of episode 1"),
        ({"options": [{"reset_mask": 1}]}, ValueError, "reset_mask"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": True}, TypeError, "seed must be an integer"),
        ({"seed": -1}, ValueError, "negative"),
        ({"seed": [1, None]}, TypeError, "seed of episode 1"),
        ({"count": 0}, ValueError, "1 or more"),
        ({"count": 2.0}, TypeError, "count must be an integer"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, message):
    with SyncBatch([Quest]) as batch, pytest.raises(error, match=message):
        Episodes(batch, **arguments)


def test_bad_batches_and_calls_are_refused():
    with pytest.raises(TypeError, match="takes an AsyncBatch"):
        Episodes([Quest])
    with SyncBatch([Quest], True) as batch, pytest.raises(ValueError, match="without auto_reset"):
        Episodes(batch[0])
    with SyncBatch([Quest] * 2) as batch:
        with pytest.raises(ValueError, match="at least one env"):
            Episodes(batch[[]])
        with pytest.raises(TypeError, match="seed of episode 1 must be an integer"):
            Episodes(batch, games=game_of, seed=lambda number: [0, "1"][number]).reset()
        assert batch.get("log") == [[], []]

        episodes = Episodes(batch)
        with pytest.raises(TypeError, match="policy must be a function"):
            episodes.play([0, 0])
        with pytest.raises(RuntimeError, match=r"call reset\(\)"):
            episodes.step([0, 0])
        episodes.reset()
        with pytest.raises(ValueError, match="expected 2 actions"):
            episodes.step([0])
        assert episodes.step([0, 0]).infos["time"] == [1, 1]


def test_too_many_actions_for_few_episodes_say_that_some_envs_are_unused():
    with SyncBatch(echoes(9, 9)) as batch:
        episodes = Episodes(batch, count=1)
        episodes.reset()
        with pytest.raises(ValueError, match="only 1 of the envs"):
            episodes.step([0, 0])
        assert episodes.step([0]).ids.tolist() == [0]
