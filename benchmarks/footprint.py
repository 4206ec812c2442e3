"""What a batch costs apart from time: the caller's processor, that of an idle batch, and memory."""

import itertools
import statistics
import time
from collections import defaultdict
from contextlib import closing
from importlib import import_module

import psutil
from tqdm import trange

from benchmarks.branching import left_by_restores, private_mib_of_snapshots
from benchmarks.contenders import without_spinning
from benchmarks.rollouts import seconds_for_rollouts
from benchmarks.workloads import Workload, gym, textworld
from remoteobj import AsyncBatch
from remoteobj._timing import round_robin

_MIB = 2**20


def measure() -> dict[str, float]:
    figures = {"idle, 16 workers: % of a core": _idle_percent(gym("CartPole-v1", 16))}
    for name, workload in ("CartPole", gym("CartPole-v1", 16)), ("TextWorld", textworld(16)):
        with AsyncBatch(workload.factories, True) as batch:
            batch.reset()
            for actions in workload.actions[:50]:
                batch.step(actions)
            memory = psutil.Process(batch.envs[0].pid).memory_full_info()
        figures[f"{name} worker: private MiB"] = memory.uss / _MIB
        figures[f"{name} worker: resident MiB, with shared pages"] = memory.rss / _MIB
    figures["growth over 1,000,000 steps, caller and workers: MiB"] = _growth(gym("CartPole-v1", 2))
    figures["200 idle TextWorld snapshots: private MiB"] = private_mib_of_snapshots()
    figures["folders, mounts and processes left by 1,000 restores"] = left_by_restores()
    figures["four isolated rollouts whose tools take 0.5 s: seconds"] = seconds_for_rollouts()
    figures |= _against_sb3()
    for workers in 2, 16, 64:
        figures[f"caller µs for each worker and step, {workers} workers"] = _caller_time(workers)
    return {name: round(value, 2) for name, value in figures.items()}


def _against_sb3(envs: int = 8, rounds: int = 3) -> dict[str, float]:
    """From the constructor to the end of the first reset, with default arguments."""
    names = {"SB3": "stable_baselines3.common.vec_env", "our SB3 drop-in": "remoteobj.compat.sb3"}
    samples, factories = defaultdict(list), gym("CartPole-v1", envs).factories
    for name in round_robin(list(names), rounds):
        kind, before = import_module(names[name]).SubprocVecEnv, _processes()
        start = time.perf_counter()
        with closing(kind(factories)) as vector:
            vector.reset()
            seconds = time.perf_counter() - start
            samples[f"{name}, {envs} CartPoles: seconds to start"].append(seconds)
            size = sum(process.memory_full_info().pss for process in _processes() - before)
            samples[f"{name}, {envs} CartPoles: MiB in its processes"].append(size / _MIB)
    return {name: statistics.median(values) for name, values in samples.items()}


def _processes() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _caller_time(workers: int) -> float:
    """The caller's own processor time, which no number of cores reduces."""
    workload, samples = gym("CartPole-v1", workers), []
    with without_spinning(), AsyncBatch(workload.factories, True) as batch:
        batch.reset()
        for _ in range(21):
            start = time.thread_time()
            for actions in workload.actions[:50]:
                batch.step(actions)
            samples.append((time.thread_time() - start) / 50 / workers * 1e6)
    return statistics.median(samples)


def _family(batch: AsyncBatch) -> list[psutil.Process]:
    supervisor = psutil.Process(batch.envs[0].pid).parent()
    return [psutil.Process(), supervisor, *supervisor.children()]


def _idle_percent(workload: Workload, seconds: float = 10) -> float:
    with AsyncBatch(workload.factories, True) as batch:
        batch.reset()
        batch.step(workload.actions[0])
        family = _family(batch)
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(seconds)
        return float(sum(sum(p.cpu_times()[:2]) for p in family) - before) / seconds * 100


def _growth(workload: Workload) -> float:
    actions, sizes = itertools.cycle(workload.actions), []
    with AsyncBatch(workload.factories, True) as batch:
        batch.reset()
        for steps in 10_000, 1_000_000:
            for _ in trange(steps, desc="memory", leave=False):
                batch.step(next(actions))
            sizes.append(sum(process.memory_info().rss for process in _family(batch)))
    return float(sizes[1] - sizes[0]) / _MIB
