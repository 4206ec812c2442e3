"""The Ray backend beside bare Ray actors: `make bench-ray`."""

import argparse
import itertools
import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import ray

from benchmarks import contenders, racing, report
from benchmarks.contenders import Timer
from benchmarks.workloads import Target, Workload, gym
from remoteobj import AsyncBatch, RayBackend
from remoteobj._timing import seconds_per_call


class BareEnv:
    def __init__(self, workload: Workload) -> None:
        self.env, self.done = workload.factory(), True

    def step(self, action: Any) -> Any:
        result: Any = (
            (self.env.reset()[0], 0.0, False, False, {}) if self.done else self.env.step(action)
        )
        self.done = result[2] or result[3]
        return result


@contextmanager
def bare_call() -> Iterator[Timer]:
    actor: Any = ray.remote(num_cpus=0)(Target).remote()
    ray.get(actor.small.remote(1))
    yield partial(seconds_per_call, lambda: ray.get(actor.small.remote(1)))
    ray.kill(actor)


@contextmanager
def bare_actor_per_env(workload: Workload) -> Iterator[Timer]:
    actor_class: Any = ray.remote(num_cpus=0)(BareEnv)
    actors = [actor_class.remote(workload) for _ in range(workload.envs)]
    actions = itertools.cycle(workload.actions)

    def step() -> Any:
        calls = [a.step.remote(action) for a, action in zip(actors, next(actions), strict=True)]
        return [np.array(column) for column in zip(*ray.get(calls), strict=True)]

    step()
    yield partial(seconds_per_call, step)
    for actor in actors:
        ray.kill(actor)


def races() -> Iterator[racing.Race]:
    def ours(envs: int, workers: int) -> Any:
        return contenders.ours(gym("CartPole-v1", envs), workers=workers, backend=RayBackend())

    calls = {
        "call_sync": contenders.our_call("small", backend=RayBackend()),
        "bare actor": bare_call(),
    }
    yield racing.Race("small call", calls, [("call_sync", "bare actor", 0.77)], 0.3)
    batches = {
        "2 actors": ours(64, 2),
        "bare actor per env": bare_actor_per_env(gym("CartPole-v1", 64)),
    }
    yield racing.Race("CartPole x64", batches, [("2 actors", "bare actor per env", 8)], 0.5)


def costs(rounds: int) -> dict[str, float]:
    """The caller's own processor time, which no number of nodes reduces."""

    def caller_us(envs: int, workers: int) -> float:
        workload = gym("CartPole-v1", envs)
        with AsyncBatch(workload.factories, True, workers=workers, backend=RayBackend()) as batch:
            batch.reset(seed=0)
            samples = []
            for _ in range(rounds):
                start = process_time()
                for actions in workload.actions[:40]:
                    batch.step(actions)
                samples.append((process_time() - start) / 40 * 1e6)
        return statistics.median(samples)

    return {
        "caller µs per message": round(caller_us(8, 8) / 8, 1),
        "caller µs per env": round((caller_us(2002, 2) - caller_us(2, 2)) / 2000, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.on_ray")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--out", type=Path, default=Path("build"))
    options = parser.parse_args()
    if "REMOTEOBJ_HERMETIC" not in os.environ:
        parser.error("run this through tools/hermetic.py")
    ray.init(address="local", include_dashboard=False)
    results = [row for race in races() for row in racing.run(race, options.rounds)]
    print(report.HEADER, *map(report.table_row, results), sep="\n")
    print(figures := costs(options.rounds))
    path = options.out / "benchmarks-ray.json"
    report.write_json(path, rounds=options.rounds, results=results, costs=figures)


if __name__ == "__main__":
    main()
