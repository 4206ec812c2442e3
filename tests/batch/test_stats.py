import subprocess
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest

from remoteobj import AsyncBatch, SyncBatch
from tests.support.envs import PlainText, echoes
from tests.support.objects import kill_self


@pytest.mark.shared_workers
@pytest.mark.contract
@pytest.mark.parametrize("mode", [False, "next_step", "same_step"])
def test_counts_agree_with_the_rows(make_batch, mode):
    batch = make_batch(echoes(1, 2, 3, 1000), mode)
    batch.reset()
    steps, episodes = np.zeros(4, int), np.zeros(4, int)
    for turn in range(300):
        view = batch if turn % 7 else batch[[3, 0]]
        step = view.step([0] * len(view))
        steps[step.ids] += ~step.replayed & (step.dones | ~step.was_reset)
        episodes[step.ids] += step.dones & ~step.replayed
    stats = batch.stats()
    assert (stats.steps.tolist(), stats.episodes.tolist()) == (steps.tolist(), episodes.tolist())
    assert stats.mean_returns[:3].tolist() == [1, 3, 6] and np.isnan(stats.mean_returns[3])
    assert stats.lengths[3] == 300
    assert (stats.returns == stats.lengths * (stats.lengths + 1) / 2).all()
    assert stats.pids.tolist() == [env.pid for env in batch.envs]
    assert batch[[2, 1]].stats().ids.tolist() == [2, 1]
    batch.reset()
    batch.close()
    assert batch.stats().returns.tolist() == [0] * 4


def test_the_slow_the_large_and_the_crashed_env_stand_out(closing, monkeypatch):
    batch = closing(AsyncBatch(echoes(99, 99, 99), True, on_crash="restart"))
    batch.reset()
    batch[1].apply(lambda env: setattr(env, "ballast", b"x" * 100_000_000))
    for action in 0, 0, kill_self:
        batch.step([partial(time.sleep, 0.05), 0, action])
    stats = batch.stats()
    assert stats.step_seconds.argmax() == 0 and stats.step_seconds[0] >= 0.05
    assert stats.memory[1] > stats.memory[0] + 90e6
    assert (stats.restarts.tolist(), stats.steps.tolist()) == ([0, 0, 1], [3, 3, 2])
    assert (stats.episodes[2], stats.mean_returns[2]) == (1, 3)
    title, *rows = str(stats).splitlines()
    assert title.split()[:3] == ["env", "steps", "episodes"] and len(rows) == 3
    assert rows[2].split()[:6] == ["2", "2", "1", "3", "2", "3"]
    monkeypatch.setitem(sys.modules, "psutil", None)
    assert np.isnan(batch.stats().memory).all()


class Scoring(PlainText):
    def step(self, action):
        obs, _, done, info = super().step(action)
        return obs, action, done, info


@pytest.mark.parametrize(("api", "total"), [("textworld", 2), (None, 3)])
@pytest.mark.parametrize("kind", [int, np.float32, lambda reward: [reward / 2] * 2])
def test_a_running_score_is_not_added_up(api, total, kind):
    batch = SyncBatch([Scoring], api=api)
    batch.reset()
    for reward in 1, 2:
        batch.step([kind(reward)])
    assert batch.stats().returns.tolist() == [total]


def test_memory_counts_descendants_after_one_search(closing, monkeypatch):
    def start_child(env):
        code = "data = b'x' * 10**8; print(flush=True); input()"
        env.child = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
        env.child.stdout.readline()

    batch, searches, search = closing(AsyncBatch(echoes())), [], psutil.Process.children
    batch[1].apply(start_child)
    with monkeypatch.context() as patch:
        patch.setattr(
            psutil.Process, "children", lambda *a, **k: searches.append(a) or search(*a, **k)
        )
        memory = batch.stats().memory
    batch[1].apply(lambda env: env.child.communicate(b"\n"))
    assert len(searches) == 1 and memory[1] > memory[0] + 9e7


@pytest.mark.posix
@pytest.mark.parametrize("workers", [None, 2])
def test_memory_adds_up_to_what_the_workers_use(closing, workers):
    stats = closing(AsyncBatch(echoes(*[9] * 8), workers=workers)).stats()
    sizes = [psutil.Process(pid).memory_full_info() for pid in set(stats.pids.tolist())]
    assert sum(size.uss for size in sizes) < stats.memory.sum() < 0.9 * sum(s.rss for s in sizes)
