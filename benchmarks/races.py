"""What is raced against what, and the ratio that we aim for."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import remoteobj
from benchmarks import contenders as c
from benchmarks.contenders import Timer
from benchmarks.racing import Race
from benchmarks.workloads import Frames, Uneven, Workload, gym, text_games, textworld
from remoteobj._wire.system import usable_cores

ASYNC, SYNC, SB3, PUFFER = "AsyncVectorEnv", "SyncVectorEnv", "SB3 SubprocVecEnv", "PufferLib"
TWO, EACH, BEST, LIMIT = "workers=2", "default layout", "best", "the limit"
BARE, BARE_VIEWS = "bare loop", "bare loop, no copy"
Comparisons = list[tuple[str, str, float | None]]


def races() -> Iterator[Race]:
    for name, method, target in ("small call", "small", 3), ("8 MB result", "large", 5):
        contenders = {
            "call_sync": c.our_call(method),
            "TextWorld _ChildEnv": c.textworld_call(method),
            "multiprocessing.managers": c.manager_call(method),
        }
        comparisons: Comparisons = [
            ("call_sync", "TextWorld _ChildEnv", target),
            ("call_sync", "multiprocessing.managers", None),
        ]
        yield Race(name, contenders, comparisons)

    yield _batch_race(
        "CartPole x64",
        gym("CartPole-v1", 64),
        [
            *[(TWO, ASYNC, 10), (TWO, SYNC, 1.2), (TWO, PUFFER, 1.2), (TWO, SB3, None)],
            *[(TWO, LIMIT, None), ("SyncBatch", SYNC, 1), (EACH, ASYNC, None)],
        ],
    )
    yield _batch_race(
        "CartPole x8",
        gym("CartPole-v1", 8),
        [
            (TWO, ASYNC, 5),
            (EACH, ASYNC, 1.3),
            (TWO, SB3, None),
            (TWO, PUFFER, None),
            (TWO, SYNC, None),
            (TWO, BARE, None),
        ],
    )
    yield _batch_race(
        "100 KB frames x16",
        Workload(Frames, 16),
        [
            (TWO, ASYNC, 6),
            ("copy=False", PUFFER, 1),
            ("copy=False", f"{PUFFER} / workers=1", None),
            ("copy=False", BARE_VIEWS, None),
            (TWO, SB3, None),
            (TWO, SYNC, None),
        ],
    )
    yield _batch_race(
        "HalfCheetah x16",
        gym("HalfCheetah-v5", 16),
        [(TWO, ASYNC, 2.5), (TWO, SYNC, None), (TWO, PUFFER, None), (TWO, LIMIT, None)],
    )
    yield _batch_race(
        "Pong x8",
        gym("ale_py:ALE/Pong-v5", 8),
        [(BEST, ASYNC, 1.1), (BEST, LIMIT, 0.85), (BEST, BARE, None), (BARE, LIMIT, None)],
    )
    text: Comparisons = [(BEST, "TextWorld AsyncBatchEnv", 1.1), (BEST, LIMIT, 0.85)]
    yield _batch_race("TextWorld x16", textworld(16), text, seconds=0.6)

    uneven = Workload(Uneven, 16)
    contenders = {"recv(8)": c.our_first_ready(uneven, 8), "our step": c.ours(uneven)}
    yield Race("uneven steps x16", contenders, [("recv(8)", "our step", 2.5)], seconds=0.5)

    games = text_games()
    for name, factory in ("start", games.make_env), ("start and load", textworld(1).factory):
        contenders = {"16 envs": _starting(factory, 16), "1 env": _starting(factory, 1)}
        yield Race(f"TextWorld {name}", contenders, [("16 envs", "1 env", 0.5)])

    contenders = {"640 envs": _per_env(640), "64 envs": _per_env(64)}
    yield Race("CartPole, per env", contenders, [("640 envs", "64 envs", 0.77)])

    for name, start in {
        # Pinned, because whether the two share a core changes the time by a factor of four.
        "small call, one core": partial(c.our_pinned_call, apart=False),
        "small call, two cores": partial(c.our_pinned_call, apart=True),
        "CartPole x8": partial(c.ours, gym("CartPole-v1", 8), workers=2),
        "CartPole x8, default layout": partial(c.ours, gym("CartPole-v1", 8)),
    }.items():
        contenders = {"spinning": _crowded(start()), "not spinning": _crowded(_no_spin(start()))}
        yield Race(f"busy cores: {name}", contenders, [("spinning", "not spinning", 0.83)], 0.4)


def _batch_race(name: str, work: Workload, comparisons: Comparisons, seconds: float = 0.15) -> Race:
    everyone = {
        TWO: c.ours(work, workers=2),
        EACH: c.ours(work),
        "copy=False": c.ours(work, workers=2, copy=False),
        "SyncBatch": c.ours(work, remoteobj.SyncBatch),
        **{f"{BEST} / workers={n}": c.ours(work, workers=n) for n in (2, 4, work.envs)},
        ASYNC: c.gymnasium_vector(work, ASYNC),
        SYNC: c.gymnasium_vector(work, SYNC),
        SB3: c.sb3(work),
        **{f"{PUFFER} / workers={n}": c.pufferlib(work, n) for n in (0, 1, 2)},
        "TextWorld AsyncBatchEnv": c.textworld_batch(work),
        LIMIT: c.limit(work),
        BARE: c.bare_loop(work),
        BARE_VIEWS: c.bare_loop(work, copy=False),
    }
    named = {each.partition(" / ")[0] for comparison in comparisons for each in comparison[:2]}
    wanted = {key: value for key, value in everyone.items() if key.partition(" / ")[0] in named}
    return Race(name, wanted, comparisons, seconds)


@contextmanager
def _starting(factory: Any, envs: int) -> Iterator[Timer]:
    def timer(_: float) -> float:
        start = perf_counter()
        with remoteobj.AsyncBatch([factory] * envs):
            return perf_counter() - start

    yield timer


@contextmanager
def _per_env(envs: int) -> Iterator[Timer]:
    with c.ours(gym("CartPole-v1", envs), workers=2) as timer:
        yield lambda seconds: timer(seconds) / envs


@contextmanager
def _no_spin(contender: AbstractContextManager[Timer]) -> Iterator[Timer]:
    os.environ["_REMOTEOBJ_NO_SPIN"] = "1"
    with contender as timer:
        del os.environ["_REMOTEOBJ_NO_SPIN"]
        yield timer


@contextmanager
def _crowded(contender: AbstractContextManager[Timer]) -> Iterator[Timer]:
    """Timed while another program keeps every core busy."""

    def crowded(seconds: float) -> float:
        command = [sys.executable, "-S", "-c", "print(flush=True)\nfor _ in range(10**9): pass"]
        burners = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(usable_cores())]
        try:
            for core, burner in zip(sorted(os.sched_getaffinity(0)), burners, strict=True):
                os.sched_setaffinity(burner.pid, [core])
                assert burner.stdout is not None
                burner.stdout.readline()
            return timer(seconds)
        finally:
            for burner in burners:
                burner.kill()
                burner.communicate()

    with contender as timer:
        yield crowded
