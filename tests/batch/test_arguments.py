import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple

from remoteobj import AsyncBatch, SyncBatch
from tests.support.envs import Echo, Recorder, echoes

MISUSES = [
    (lambda b: b.step([1]), ValueError, "expected 3 actions"),
    (lambda b: b.step(np.zeros(4, int)), ValueError, "got 4"),
    (lambda b: b.step("abc"), TypeError, "list of actions"),
    (lambda b: b.step(np.array(1)), TypeError, "list of actions"),
    (lambda b: b.step(1), TypeError, "list of actions"),
    (lambda b: b.step({"a": [1, 2]}), ValueError, "expected 3 actions"),
    (lambda b: b.step({}), ValueError, "empty dict"),
    (lambda b: b.load("abc"), TypeError, "list of game files"),
    (lambda b: b.load(["a"]), ValueError, "expected 3 game files"),
    (lambda b: b.seed([1, 2]), ValueError, "expected 3 seeds"),
    (lambda b: b.seed(1.5), TypeError, "seed"),
    (lambda b: b.seed(-1), ValueError, "negative"),
    (lambda b: b.reset(seed=[1, 2, "3"]), TypeError, "integers"),
    (lambda b: b.reset(options=[{}]), ValueError, "options"),
    (lambda b: b.reset(options=[1, 2, 3]), TypeError, "options"),
    (lambda b: b.call_each("add", [1]), ValueError, "expected 3 values"),
    (lambda b: b.call(None), TypeError, "path"),
    (lambda b: b[3], IndexError, "no env 3"),
    (lambda b: b[-4], IndexError, "no env -4"),
    (lambda b: b[[1, -2]], ValueError, "repeated"),
    (lambda b: b[[True]], ValueError, "mask"),
    (lambda b: b[1.0], TypeError, "integer"),
    (lambda b: b.envs[7], IndexError, "no env 7"),
    (lambda b: b.send([1, 1], ids=[0, 0]), ValueError, "repeated"),
    (lambda b: b.recv(), RuntimeError, "send"),
    (lambda b: b.recv(0), ValueError, "count"),
]


def test_misuse_is_refused_and_changes_nothing(make_batch):
    batch = make_batch(echoes(9, 9, 9))
    with pytest.raises(RuntimeError, match="reset"):
        batch.step([0] * 3)
    batch.reset()
    for misuse, error, message in MISUSES:
        with pytest.raises(error, match=message):
            misuse(batch)
    assert batch.apply(lambda env: (env.episode, env.steps, env.game)) == [(1, 0, None)] * 3
    assert batch.step([0] * 3).rewards.tolist() == [1] * 3


@pytest.mark.shared_workers
def test_one_unpicklable_action_stops_the_whole_step(make_async):
    batch = make_async(echoes())
    batch.reset()
    with pytest.raises(Exception, match=r"pickle a lock.*step\(\)"):
        batch.step([0, 0, 0, threading.Lock()])
    assert batch.get("steps") == [0] * 4


@pytest.mark.parametrize("kind", [SyncBatch, AsyncBatch])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_fns": []}, "at least one"),
        ({"env_fns": Echo}, "list of functions"),
        ({"env_fns": [Echo, Echo()]}, r"env_fns\[1\] is a Echo, not a factory"),
        ({"env_fns": [dict]}, "lacks reset"),
        ({"auto_reset": "always"}, "auto_reset"),
        ({"auto_reset": None}, "auto_reset"),
        ({"api": "atari"}, "unknown api"),
    ],
)
def test_bad_constructor_arguments(kind, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(**{"env_fns": [Echo]} | arguments)


@pytest.mark.parametrize(
    "setting",
    [
        {"workers": 0},
        {"workers": "all"},
        {"on_crash": "retry"},
        {"max_restarts": -1},
        {"timeout": -1},
    ],
)
def test_bad_worker_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        AsyncBatch([Echo], **setting)


def test_the_same_instance_twice_is_refused():
    env = Echo()
    with pytest.raises(ValueError, match="envs 0 and 1 are the same instance"):
        SyncBatch([lambda: env, lambda: gymnasium.Wrapper(env)])


PAIR = Tuple([Discrete(9), Discrete(9)])
FORMS = {
    "numbers": (
        Discrete(9),
        [[1, 2], (1, 2), np.array([1, 2]), [np.int8(1), np.int64(2)], range(1, 3)],
    ),
    "text": (Text(9), [["go", "é"], ("go", "é"), np.array(["go", "é"])]),
    "dict": (
        Dict(a=Discrete(9), b=Box(0, 9, (1,))),
        [
            [{"a": 1, "b": [3]}, {"a": 2, "b": [4]}],
            {"a": np.array([1, 2]), "b": np.array([[3], [4]])},
        ],
    ),
    "as many parts as envs": (
        PAIR,
        [
            [(1, 3), (2, 4)],
            ((1, 3), (2, 4)),
            (np.array([1, 2]), np.array([3, 4])),
            ([1, 2], [3, 4]),
        ],
    ),
    "tuple in dict": (
        Dict(pair=PAIR),
        [[{"pair": (1, 3)}, {"pair": (2, 4)}], {"pair": (np.array([1, 2]), np.array([3, 4]))}],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_actions_in_any_form(make_batch, name):
    space, forms = FORMS[name]
    batch = make_batch([lambda: Recorder(space)] * 2)
    batch.reset()
    for actions in forms:
        batch.step(actions)
    assert batch.get("actions") == [[action] * len(forms) for action in forms[0]]
