"""Generic commands, views and single envs."""

from pathlib import Path

import numpy as np
import pytest

from remoteobj import AsyncBatch, ClosedError, SyncBatch
from tests.support.envs import ACTION, ID, Echo, echoes


@pytest.mark.smoke
@pytest.mark.shared_workers
@pytest.mark.contract
def test_commands_give_a_row_per_env(make_batch):
    batch = make_batch(echoes(9, 9, 9))
    assert batch.call("arguments", 1, path=2) == [((1,), {"path": 2})] * 3
    assert batch.call_each("echo", ["a", "b", "c"]) == ["a", "b", "c"]
    assert batch.broadcast("set_level", 4) == [None] * 3
    assert batch.get("level") == [4] * 3
    assert batch.hasattr("inner.deep") == [True] * 3
    assert batch.apply(lambda env, factor: env.id * factor, factor=2) == [0, 2, 4]


def test_a_broadcast_to_an_attribute_names_set(make_batch):
    batch = make_batch(echoes())
    with pytest.raises(TypeError, match=r"level is not callable.* type int.*set\(\)"):
        batch.broadcast("level", 3)
    batch.set("level", 3)
    assert batch.get("level") == [3] * 4


def test_a_function_in_place_of_a_path_names_apply(make_batch):
    def level_of(env):
        return env.level

    batch = make_batch(echoes())
    with pytest.raises(TypeError, match=r"use apply\(\) to run a function"):
        batch.call(level_of)
    assert batch.apply(level_of) == [0] * 4


def test_a_path_may_come_from_an_array_of_names(make_batch):
    batch = make_batch(echoes(9, 9))
    (path,) = np.array(["level"])
    batch.set(path, 3)
    assert batch.get(path) == [3, 3]


@pytest.mark.shared_workers
def test_each_env_gets_its_own_copy(make_batch):
    batch, value = make_batch(echoes(9, 9, 9)), {"tasks": [1]}
    batch.set("value", value)
    batch.broadcast("set_level", value)
    value["tasks"].append("caller")
    batch[0].apply(lambda env: (env.value["tasks"].clear(), env.level["tasks"].clear()))
    assert batch.get("value") == batch.get("level") == [{"tasks": []}, *[{"tasks": [1]}] * 2]


def test_views(make_batch):
    batch = make_batch(echoes())
    mask = np.array([True, False, False, True])
    for key, ids in [
        (3, [3]),
        (np.int64(-1), [3]),
        ([3, 0, 2], [3, 0, 2]),
        (np.array([1, 2]), [1, 2]),
        (slice(None, None, -2), [3, 1]),
        (mask, [0, 3]),
        (np.where(mask), [0, 3]),
        (mask.tolist(), [0, 3]),
    ]:
        view = batch[key]
        assert view.get("id") == view.reset().ids.tolist() == ids
        step = view.step(np.array(ids) + 10)
        assert step.obs[:, ID].tolist() == (step.obs[:, ACTION] - 10).tolist() == ids
        assert view.last.ids.tolist() == [env.get_sync("id") for env in view.envs] == ids


@pytest.mark.shared_workers
def test_ids_in_a_view_are_those_of_the_whole_batch(make_batch):
    view = make_batch(echoes())[2:]
    assert (
        view[3].get("id") == view[[False, True]].get("id") == [view.envs[3].get_sync("id")] == [3]
    )
    with pytest.raises(IndexError, match="no env 0"):
        view[0]


def test_an_empty_view_does_nothing(make_batch):
    batch = make_batch(echoes())
    view = batch[np.zeros(4, bool)]
    assert len(view) == len(view.reset(seed=1).obs) == len(view.step([]).rewards) == 0
    assert view.get("id") == [] and batch.get("episode") == [0] * 4


@pytest.mark.contract
def test_one_env_has_the_proxy_interface(make_batch):
    batch = make_batch(echoes())
    batch.envs[1].call("add", "x")
    batch.envs[0].get("id")
    assert batch.envs[1].result() == 1 and batch.envs[0].result() == 0
    batch.envs[2].set_sync("level", 3)
    assert batch.get("level") == [0, 0, 3, 0]
    assert isinstance(batch.envs[0].get("missing").exception(), AttributeError)
    assert batch.envs[0].alive and batch.envs[0].pid > 0


@pytest.mark.shared_workers
def test_parts_cannot_close_workers(make_batch):
    batch = make_batch(echoes())
    for refused in batch[0].close, batch.envs[0].close, batch.envs[0].restart:
        with pytest.raises(TypeError, match="batch"):
            refused()
    assert batch.get("id") == [0, 1, 2, 3]


@pytest.mark.contract
def test_use_after_close(make_batch, tmp_path):
    with make_batch(echoes(log=tmp_path / "log")) as batch:
        view, env = batch[1:], batch.envs[0]
    assert (tmp_path / "log").read_text() == "closed\n" * 4
    for use in batch.reset, batch.seed, batch.recv, view.render, lambda: env.get("id"):
        with pytest.raises(ClosedError):
            use()


def test_game_files_in_any_form(make_batch):
    batch, names = make_batch(echoes(9, 9)), ["my game.z8", "forêt.z8"]
    for files in names, tuple(names), np.array(names), map(Path, names):
        batch.load(files)
        assert [(type(game), game) for game in batch.get("game")] == [(str, n) for n in names]


@pytest.mark.parametrize(("workers", "sizes"), [(None, [1] * 5), (2, [3, 2]), (9, [1] * 5)])
def test_workers_share_the_envs(workers, sizes):
    with AsyncBatch([Echo] * 5, workers=workers) as batch:
        pids = [env.pid for env in batch.envs]
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == sizes


@pytest.mark.posix
def test_auto_is_the_usable_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 5})
    with AsyncBatch([Echo] * 5, workers="auto") as batch:
        assert len({env.pid for env in batch.envs}) == 3


def test_a_view_keeps_its_batch_open():
    view = SyncBatch(echoes())[1]
    assert view.get("id") == [1]
