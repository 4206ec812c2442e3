"""Every layout gives the same trajectory, whatever is done in whatever order."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remoteobj import AsyncBatch, ProcessBackend, Reset, Step, SyncBatch
from tests.support.compare import assert_same, fields
from tests.support.envs import Echo, draw_from_global_streams, echoes
from tests.support.processes import ROOT

LENGTHS = 1, 2, 3, 4, 7
ids = st.just(range(5)) | st.lists(st.integers(0, 4), min_size=1, unique=True)
moves = st.tuples(
    st.sampled_from(
        ["step"] * 6 + ["reset", "seed", "level", "call reset", "load", "send", "recv", "draw"]
    ),
    ids,
    st.integers(0, 99),
)
# A new worker's global random streams go on from a new seed.
moves_without_draws = moves.filter(lambda move: move[0] != "draw")


def play(batch, name, ids, number):
    view = batch if ids == range(5) else batch[ids]
    actions = [number + env for env in ids]
    try:
        result = {
            "step": lambda: view.step(np.array(actions) if number % 2 else actions),
            "reset": lambda: view.reset(seed=number if number % 2 else None),
            "seed": lambda: view.seed(number),
            "level": lambda: view.broadcast("set_level", number),
            "call reset": lambda: [obs.copy() for obs, _ in view.call("reset")],
            "load": lambda: view.load(actions),
            "send": lambda: view.send(actions),
            "recv": view.recv,
            "draw": lambda: view.apply(draw_from_global_streams),
        }[name]()
    except RuntimeError as refusal:
        return str(refusal)
    if isinstance(result, Step):
        return fields(result)
    return tuple(result) if isinstance(result, Reset) else result


@pytest.mark.shared_workers
@pytest.mark.parametrize("mode", [False, "next_step", "same_step"])
@pytest.mark.parametrize("quiet", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_caller": True}, {"soft_timeout": 50}], ids=str)
def test_layouts_agree(make_async, mode, quiet, options):
    envs = echoes(*LENGTHS, quiet=quiet)
    check_agreement(SyncBatch(envs, mode), make_async(envs, mode, **options))


@pytest.mark.matrix
@pytest.mark.posix
@pytest.mark.parametrize("mode", [False, "next_step", "same_step"])
def test_another_python_with_working_folders_agrees(closing, python, mode):
    backend = ProcessBackend(python=python, workdir=True, environ={"PYTHONPATH": str(ROOT)})
    envs = echoes(*LENGTHS)
    check_agreement(SyncBatch(envs, mode), closing(AsyncBatch(envs, mode, backend=backend)))


def check_agreement(serial, parallel):
    @settings(max_examples=settings.default.max_examples // 2)
    @given(st.lists(moves, min_size=5, max_size=30))
    def check(script):
        for batch in serial, parallel:
            batch.set("episode", 0)
            batch.set("level", 0)
            batch.reset(seed=0)
        for move in script:
            assert_same(play(parallel, *move), play(serial, *move))
        parallel.get("id")
        assert_same(fields(parallel.last), fields(serial.last))

    check()


@pytest.mark.parametrize("mode", [False, "next_step", "same_step"])
def test_envs_without_infos_give_the_same_results(mode):
    """Their steps take a shorter path."""

    def without_infos(result):
        if isinstance(result, dict):
            return {name: value for name, value in result.items() if "infos" not in name}
        return result[0] if isinstance(result, tuple) else result

    @given(st.lists(moves, min_size=5, max_size=30))
    def check(script):
        batches = [SyncBatch(echoes(*LENGTHS, quiet=quiet), mode) for quiet in (False, True)]
        for move in [("reset", range(5), 1), *script]:
            assert_same(*(without_infos(play(batch, *move)) for batch in batches))
        assert_same(*(without_infos(fields(batch.last)) for batch in batches))

    check()


class Memoryless(Echo):
    """Nothing outlasts its episodes but its settings."""

    def _observe(self, action):
        self.episode, self.np_random = 0, np.random.default_rng(self.level)
        return super()._observe(action)


@pytest.mark.shared_workers
@pytest.mark.parametrize("mode", [False, "next_step", "same_step"])
def test_recycling_does_not_show(make_async, mode):
    envs = [partial(Memoryless, env, length) for env, length in enumerate([1, 1, 2, 1, 3])]
    serial, recycled = SyncBatch(envs, mode), make_async(envs, mode, recycle_after=3)

    @settings(max_examples=5)
    @given(st.lists(moves_without_draws, min_size=15, max_size=20))
    def check(script):
        for move in ("reset", range(5), 1), *script:
            assert_same(play(recycled, *move), play(serial, *move))
        recycled.get("id")
        assert_same(fields(recycled.last), fields(serial.last))
        assert_same(recycled.stats().mean_returns, serial.stats().mean_returns)

    check()
