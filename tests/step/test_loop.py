"""The compiled loop agrees with its Python twin, and no value of an env's can harm it."""

import gc
import sys
from collections import OrderedDict, namedtuple
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remoteobj import SyncBatch
from remoteobj._step import loop_py
from remoteobj._step.rows import ROW_DTYPE
from tests.support.compare import assert_same, fields
from tests.support.processes import run_script
from tests.support.values import AWKWARD_ARRAYS

pytestmark = pytest.mark.posix


@contextmanager
def using(name):
    from remoteobj._step import loop_c

    loop = {"compiled": loop_c, "twin": loop_py}[name]
    with (
        mock.patch("remoteobj._envs.shard.step_rows", loop.step_rows),
        mock.patch("remoteobj._envs.runner.add_row", loop.add_row),
        mock.patch("remoteobj._batch.reader.columns", loop.columns),
    ):
        yield


class Hostile:
    def __float__(self):
        raise ArithmeticError("no float")

    def __bool__(self):
        raise ArithmeticError("no bool")


class Number(float):
    pass


class Array(np.ndarray):
    pass


class Info(dict):
    pass


class Meddler(str):
    """A key that empties its dict when it is compared."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        self.owner.clear()
        return True


def meddling(key, value):
    meddler = Meddler(key)
    meddler.owner = {meddler: value}
    return meddler.owner


Result = namedtuple("Result", "obs reward terminated truncated info")
SQUARE = np.arange(4, dtype=np.float32).reshape(2, 2)
ARRAYS = [
    *(SQUARE, SQUARE.T, SQUARE[::-1], np.broadcast_to(np.float32(7), (2, 2)), SQUARE.view(Array)),
    *(SQUARE.ravel(), SQUARE[:1], SQUARE[None], SQUARE.astype(">f4"), SQUARE.view(np.int32)),
    *(SQUARE.astype(np.dtype("f4", metadata={"unit": "m"})), SQUARE.astype(float)),
    *(array for name, array in AWKWARD_ARRAYS.items() if "large" not in name),
    np.ones((2, 600)).T,
]
NUMBERS = [
    *(0.5, -1.0, float("nan"), float("inf"), 3, -1, 2**53 + 1, 2**63, -(2**63), 10**400, True),
    *(np.float64(2), np.float32(0.1), np.float16(3), np.int8(-4), np.uint64(2**64 - 1), np.True_),
    *(Number(2), None, "1.5"),
]
leaves = st.sampled_from(ARRAYS) | st.sampled_from(NUMBERS)
pairs = st.fixed_dictionaries({"a": leaves, "b": leaves})
observations = st.one_of(
    leaves, pairs, pairs.map(OrderedDict), st.tuples(leaves, pairs), st.lists(leaves, max_size=1)
)
infos = st.one_of(
    st.just({}) | st.none(),
    st.dictionaries(st.sampled_from("ab"), leaves),
    pairs.map(Info),
    leaves.map(lambda value: {"a": value, "b": value}),
)
flags = st.sampled_from([False] * 9 + [np.False_, True, np.True_, 0, 1, None, Hostile()])
rewards = st.sampled_from([*NUMBERS, 1.0, 1.0, Hostile(), [1, 2], np.array(2.0)])
results = st.tuples(observations, rewards, flags, flags, infos).flatmap(
    lambda five: st.sampled_from([five] * 6 + [list(five), Result(*five), five[:4], None])
)


class Playing:
    def __init__(self, first, script):
        self.first, self.script = first, iter(script)

    def reset(self):
        return self.first, {}

    def step(self, action):
        result = next(self.script)
        return result() if callable(result) else result


def columns_of(step):
    """Every column of the step's rows, except the time that the step took."""
    table = np.frombuffer(step._rows.data, ROW_DTYPE)
    return {name: table[name].copy() for name in ROW_DTYPE.names if name != "seconds"}


def play(name, mode, first, script):
    outcomes = []
    columns = []
    with (
        using(name),
        SyncBatch([partial(Playing, first, script)] * 2, mode, api="gymnasium") as batch,
    ):
        batch.reset()
        for _ in script:
            try:
                step = batch.step([0, 0])
                outcomes.append([fields(step), step._rows.own_rewards()])
                columns.append(columns_of(step))
            except Exception as error:
                outcomes.append(repr(error))
        stats = batch.stats()
        return (
            outcomes,
            columns,
            stats.steps,
            stats.episodes,
            stats.returns,
            stats.lengths,
            stats.mean_returns,
        )


@settings(max_examples=4 * settings.default.max_examples)
@given(st.sampled_from([False, True, "same_step"]), st.lists(results, max_size=4), st.data())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_two_loops_agree(mode, script, data):
    usual = [result[0] for result in script if result] or [SQUARE]
    first = data.draw(st.sampled_from([*usual, SQUARE]))
    script = [each for result in script for each in (result, result)]  # The second finds a form.
    assert_same(play("compiled", mode, first, script), play("twin", mode, first, script))


@pytest.mark.parametrize("name", ["compiled", "twin"])
def test_a_dict_that_changes_while_it_is_read_does_no_harm(name):
    usual = {"a": SQUARE}, 0.0, False, False, {"a": 1}
    script = [
        usual,
        lambda: (meddling("a", SQUARE.copy()), *usual[1:]),
        lambda: (*usual[:4], meddling("a", 10**6)),
        usual,
    ]
    outcomes, *_ = play(name, False, usual[0], script)
    assert_same(outcomes[-1], outcomes[0])


@pytest.mark.matrix
@pytest.mark.parametrize(
    "result",
    [
        (SQUARE, 0.25, False, False, {}),
        (SQUARE.T, np.float32(1), np.False_, False, {"mask": np.ones(3), "n": 10**9}),
        ({"a": SQUARE, "text": "t" * 9}, 10**30, False, False, {"list": [0.5]}),
        (SQUARE[:1], [1.5], True, False, {"n": 2**70}),
        (SQUARE, Hostile(), False, False, {"n": 0.5}),
        (SQUARE, 0.25, Hostile(), False, {}),
    ],
)
def test_no_reference_is_leaked(result):
    def parts(value):
        inner = value.values() if type(value) is dict else value if type(value) is tuple else ()
        return [value, *(part for each in inner for part in parts(each))]

    def counts(steps):
        play("compiled", True, result[0], [result] * steps)
        while gc.collect():
            pass
        own = [part for part in parts(result) if not isinstance(part, bool | np.bool_)]
        return list(map(sys.getrefcount, own)), sys.getallocatedblocks()

    counts(300)
    (before, blocks), (after, more_blocks) = counts(10), counts(300)
    assert after == before and more_blocks < blocks + 100


@pytest.mark.parametrize(("in_caller", "in_workers"), ["01", "10"])
def test_they_work_together_and_say_which_is_in_use(tmp_path, in_caller, in_workers):
    source = f"""
        from remoteobj import AsyncBatch, ProcessBackend
        from tests.support.envs import ACTION, echoes
        backend = ProcessBackend(environ={{"REMOTEOBJ_PURE_PYTHON": "{in_workers}"}})
        with AsyncBatch(echoes(), backend=backend) as batch:
            batch.reset()
            for action in range(300):
                assert batch.step([action] * 4).obs[:, ACTION].tolist() == [action] * 4
            print(batch.stats())
    """
    title = run_script(tmp_path, source, env={"REMOTEOBJ_PURE_PYTHON": in_caller}).splitlines()[0]
    assert ("(pure Python)" if in_caller == "1" else "(compiled)") in title
