"""What is raced against what, and the ratio that we aim for."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import gymnasium

import remoteobj
from benchmarks import contenders as c
from benchmarks import elsewhere, usages
from benchmarks.branching import going_back, restoring
from benchmarks.contenders import Timer
from benchmarks.racing import Race
from benchmarks.workloads import (
    Dividing,
    Frames,
    Uneven,
    Workload,
    gym,
    text_games,
    textworld,
    with_policy,
)
from remoteobj._system.cores import usable_cores
from remoteobj.compat.gymnasium import AsyncVectorEnv

ASYNC, SYNC, PUFFER = "AsyncVectorEnv", "SyncVectorEnv", "PufferLib"
TWO, CALLER, EACH = "workers=2", "caller and one worker", "default layout"
DROP_IN, SB3_DROP_IN, DUMMY = "Gymnasium drop-in", "SB3 drop-in", "DummyVecEnv"
VIEWS, LIMIT = "copy=False", "the limit"
Comparisons = list[tuple[str, str, float | None]]

# For each layout, the floor's that it is held against, and the share of that speed to reach.
SHARES_OF_FLOOR = {
    CALLER: (CALLER, 0.85),
    DROP_IN: (CALLER, 0.75),
    TWO: (TWO, 0.8),
    EACH: (EACH, 0.75),
    "SyncBatch": ("serial", 0.85),
}
OTHER_ENVS = (
    *("Pendulum-v1", "Blackjack-v1", "minigrid:MiniGrid-DoorKey-8x8-v0"),
    *("LunarLander-v3", "Ant-v5", "Humanoid-v5"),
)


def races() -> Iterator[Race]:
    yield from _calls()
    yield from _batches()
    yield from usages.races()
    yield from _drop_ins()
    yield from _special_cases()


def _calls() -> Iterator[Race]:
    contenders: dict[str, AbstractContextManager[Timer]]
    managers, child = "multiprocessing.managers", "TextWorld _ChildEnv"
    for name, method, target in ("small call", "small", 3), ("8 MB result", "large", 5):
        contenders = {
            "call_sync": c.our_call(method),
            child: c.textworld_call(method),
            managers: c.manager_call(method),
        }
        yield Race(name, contenders, [("call_sync", peer, target) for peer in (managers, child)])
    contenders = {
        "call_sync": c.our_call("small", after_async=True),
        managers: c.manager_call("small"),
    }
    yield Race("small call, after an async one", contenders, [("call_sync", managers, 3)])
    contenders = {"ChildProxy": c.starting_proxy(), "a spawned manager": c.starting_manager()}
    yield Race("start and close", contenders, [("ChildProxy", "a spawned manager", 0.67)])
    contenders = {"ours": c.our_stream(), "RPyC": c.rpyc_obj("next")}
    yield Race("item of a stream", contenders, [("ours", "RPyC", 3)])
    contenders = {
        "live": c.our_live("call"),
        "call_sync": c.our_call("small"),
        "RPyC": c.rpyc_obj("call"),
    }
    yield Race("call through live", contenders, [("live", "call_sync", 0.83), ("live", "RPyC", 3)])
    contenders = {"live": c.our_live("fresh array"), "call_sync": c.our_call("fresh_array")}
    yield Race("fresh 8 MB array through live", contenders, [("live", "call_sync", 0.91)])
    contenders = {
        "lend": c.our_live("callback"),
        "a small call": c.our_call("small"),
        "RPyC": c.rpyc_obj("callback"),
    }
    yield Race("callback", contenders, [("lend", "a small call", 0.5), ("lend", "RPyC", 1)])
    for at_once in 1, 100:
        contenders = {
            "ProxyPool": c.pool_calls(True, at_once),
            "ProcessPoolExecutor": c.pool_calls(False, at_once),
        }
        yield Race(
            f"pool calls, {at_once} at once", contenders, [("ProxyPool", "ProcessPoolExecutor", 3)]
        )
    contenders = {name: c.round_trip(name, 50 * 10**6) for name in ("torch", "numpy")}
    yield Race("50 MB there and back", contenders, [("torch", "numpy", 0.9)])
    contenders = {"4 replicas": c.starting_pool(4), "1 replica": c.starting_pool(1)}
    yield Race("start torch models", contenders, [("4 replicas", "1 replica", 0.5)])
    for size in 100, 400:
        contenders = {"call_sync": c.our_result(size * 10**6), "a copy": c.one_copy(size * 10**6)}
        yield Race(f"{size} MB result", contenders, [("call_sync", "a copy", 0.167)])


def _batches() -> Iterator[Race]:
    for name, work in {
        "CartPole x8": gym("CartPole-v1", 8),
        "CartPole x64": gym("CartPole-v1", 64),
        "Taxi x16": gym("Taxi-v4", 16),
        "FrozenLake x16": gym("FrozenLake-v1", 16),
        "HalfCheetah x16": gym("HalfCheetah-v5", 16),
        "Pong x8": gym("ale_py:ALE/Pong-v5", 8),
    }.items():
        comparisons: Comparisons = []
        for layout, (floor, share) in SHARES_OF_FLOOR.items():
            comparisons += [(layout, f"floor, {floor}", share), (layout, SYNC, None)]
        comparisons += [(CALLER, ASYNC, None), (EACH, ASYNC, None), (CALLER, PUFFER, 1)]
        yield _batch_race(name, work, comparisons)
    comparisons = [(CALLER, SYNC, 1.1), (CALLER, ASYNC, None), (VIEWS, PUFFER, 1)]
    yield _batch_race("100 KB frames x16", Workload(Frames, 16), comparisons)
    comparisons = [(CALLER, SYNC, 1.3), (TWO, SYNC, 1)]
    yield _batch_race("CartPole x16 that warns at every step", Workload(Dividing, 16), comparisons)
    for env in OTHER_ENVS:
        comparisons = [("SyncBatch", SYNC, 1), (CALLER, SYNC, 1.3), (DROP_IN, SYNC, 1.25)]
        comparisons += [(EACH, ASYNC, None), (CALLER, ASYNC, None)]
        if "MiniGrid" not in env and "Blackjack" not in env:  # PufferLib fails on their spaces.
            comparisons.append((CALLER, PUFFER, 1))
        name = env.rpartition(":")[2].partition("-")[0]
        yield _batch_race(f"{name} x16", gym(env, 16), comparisons)
    for env in "CartPole-v1", "HalfCheetah-v5":
        comparisons = [(CALLER, SYNC, 1), (SB3_DROP_IN, DUMMY, 1)]
        name = env.partition("-")[0]
        yield _batch_race(f"{name} x16 with a policy", with_policy(env, 16, 1), comparisons)
    work = with_policy("Ant-v5", 16, threads=usable_cores())  # Which is torch's default.
    yield _batch_race("Ant x16 with a policy on every core", work, [(CALLER, SYNC, 1.25)], 0.2)
    comparisons = [
        (CALLER, "TextWorld AsyncBatchEnv", 1.1),
        (EACH, "TextWorld AsyncBatchEnv", None),
    ]
    yield _batch_race("TextWorld x16", textworld(16), [*comparisons, (CALLER, LIMIT, 0.85)], 0.6)


def _drop_ins() -> Iterator[Race]:
    """Each as it comes, and on its best layout, beside its original and a serial loop."""
    caller = {"workers": 1, "use_caller": True}
    yield _batch_race(
        "SB3 drop-in, CartPole x16", gym("CartPole-v1", 16), [(SB3_DROP_IN, DUMMY, 1)]
    )
    for env in "CartPole-v1", "minigrid:MiniGrid-DoorKey-8x8-v0", "HalfCheetah-v5":
        name, work = env.rpartition(":")[2].partition("-")[0], gym(env, 16)
        ours = partial(c.tianshou, work, "remoteobj.compat.tianshou:SubprocVectorEnv")
        contenders = {EACH: ours(), CALLER: ours(**caller)}
        originals = ["SubprocVectorEnv", "DummyVectorEnv"] + ["ShmemVectorEnv"] * (
            "Grid" not in env
        )
        contenders |= {each: c.tianshou(work, f"tianshou.env:{each}") for each in originals}
        comparisons: Comparisons = [(EACH, "SubprocVectorEnv", 1)]
        comparisons += [(CALLER, each, 1) for each in originals]
        yield Race(f"Tianshou drop-in, {name} x16", contenders, comparisons, 0.06)

        ours = partial(c.torch_ac, work, "remoteobj.compat.torch_ac:ParallelEnv")
        contenders = {EACH: ours(), CALLER: ours(**caller)}
        contenders["ParallelEnv"] = c.torch_ac(work, "torch_ac.utils:ParallelEnv")
        contenders["a serial loop"] = c.torch_ac(work, "benchmarks.serial:SerialEnvs")
        comparisons = [
            (EACH, "ParallelEnv", 1),
            (CALLER, "ParallelEnv", 1),
            (CALLER, "a serial loop", 1),
        ]
        yield Race(f"torch-ac drop-in, {name} x16", contenders, comparisons, 0.06)


def _special_cases() -> Iterator[Race]:
    uneven = Workload(Uneven, 16)
    contenders = {"recv(8)": c.our_first_ready(uneven, 8), "our step": c.ours(uneven)}
    yield Race("uneven steps x16", contenders, [("recv(8)", "our step", 2.5)], seconds=0.5)

    other, usual, http = "another virtualenv", "the usual worker", "an HTTP server"
    for envs in 1, 16:
        contenders = {name: elsewhere.in_workers(envs, name == other) for name in (other, usual)}
        comparisons: Comparisons = [(other, usual, 0.9)]
        if envs == 1:
            contenders[http] = elsewhere.behind_http()
            comparisons.append((other, http, 5))
        yield Race(f"CartPole x{envs} elsewhere", contenders, comparisons)

    games = text_games()
    for name, factory in ("start", games.make_env), ("start and load", textworld(1).factory):
        contenders = {"16 envs": _starting(factory, 16), "1 env": _starting(factory, 1)}
        yield Race(f"TextWorld {name}", contenders, [("16 envs", "1 env", 0.5)])

    replay, *ours = "replay and step", "restore and step", "restore", "snapshot and close"
    contenders = {way: going_back(way) for way in (replay, *ours)}
    comparisons = [(way, replay, 8 if way == ours[0] else None) for way in ours]
    yield Race("TextWorld at depth 20", contenders, comparisons, seconds=0.3)

    contenders = {"a folder of 100 files": restoring(100), "no folder": restoring(0)}
    yield Race("restore", contenders, [("a folder of 100 files", "no folder", 0.33)], 0.3)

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


def _batch_race(name: str, work: Workload, comparisons: Comparisons, seconds: float = 0.06) -> Race:
    caller = {"workers": 1, "use_caller": True}
    can_share = "MiniGrid" not in name  # Gymnasium cannot put its text in shared memory.
    everyone = {
        EACH: c.ours(work),
        "SyncBatch": c.ours(work, remoteobj.SyncBatch),
        ASYNC: c.gymnasium_vector(work, gymnasium.vector.AsyncVectorEnv, shared_memory=can_share),
        SYNC: c.gymnasium_vector(work, gymnasium.vector.SyncVectorEnv),
        DUMMY: c.sb3(work, "stable_baselines3.common.vec_env:DummyVecEnv"),
        **{f"{PUFFER} / workers={n}": c.pufferlib(work, n) for n in (0, 1, 2)},
        "TextWorld AsyncBatchEnv": c.textworld_batch(work),
        LIMIT: c.limit(work),
        TWO: c.ours(work, workers=2),
        CALLER: c.ours(work, **caller),
        VIEWS: c.ours(work, copy=False, **caller),
        DROP_IN: c.gymnasium_vector(work, AsyncVectorEnv, **caller),
        SB3_DROP_IN: c.sb3(work, "remoteobj.compat.sb3:SubprocVecEnv", **caller),
        "floor, serial": c.floor(work, 0, use_caller=True),
        f"floor, {CALLER}": c.floor(work, 1, use_caller=True),
        f"floor, {TWO}": c.floor(work, 2, use_caller=False),
        f"floor, {EACH}": c.floor(work, work.envs, use_caller=False),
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
    with ExitStack() as stack:
        with c.without_spinning():
            timer = stack.enter_context(contender)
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
