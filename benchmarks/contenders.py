"""Each contender starts its library on a workload and yields a `Timer` for it."""

import importlib
import itertools
import multiprocessing
import os
import pkgutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from multiprocessing.managers import BaseManager
from subprocess import PIPE
from time import perf_counter
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import remoteobj
from benchmarks.floor import Floor
from benchmarks.workloads import Target, Workload
from remoteobj._system.cores import usable_cores
from remoteobj._timing import seconds_per_call

Timer = Callable[[float], float]  # Runs for about so many seconds; returns seconds per operation.


def _stepping(step: Callable[[Any], Any], workload: Workload) -> Timer:
    actions = itertools.cycle(workload.actions)
    if workload.policy is None:
        # Unpacked, as by a training loop, so that nothing lazy goes unpaid.
        return partial(seconds_per_call, lambda: [*step(next(actions))])
    policy, obs = workload.policy(), step(next(actions))[0]

    def act() -> None:
        nonlocal obs
        obs, *_ = step(policy(obs))

    return partial(seconds_per_call, act)


def without_spinning() -> Any:
    """Workers that start in this context, and their caller, sleep as soon as they wait."""
    return mock.patch.dict(os.environ, _REMOTEOBJ_NO_SPIN="1")


@contextmanager
def ours(workload: Workload, kind: Any = remoteobj.AsyncBatch, **options: Any) -> Iterator[Timer]:
    with kind(workload.factories, True, **options) as batch:
        batch.reset(seed=0)
        yield _stepping(batch.step, workload)


@contextmanager
def our_first_ready(workload: Workload, count: int) -> Iterator[Timer]:
    with remoteobj.AsyncBatch(workload.factories, True) as batch:
        batch.reset(seed=0)
        batch.send(workload.actions[0])

        def cycle() -> None:
            batch.send(workload.actions[0][:count], batch.recv(count).ids)

        yield lambda seconds: seconds_per_call(cycle, seconds) * workload.envs / count


@contextmanager
def gymnasium_vector(workload: Workload, kind: Any, **options: Any) -> Iterator[Timer]:
    with closing(kind(workload.factories, **options)) as envs:
        envs.reset(seed=0)
        yield _stepping(envs.step, workload)


@contextmanager
def sb3(workload: Workload, name: str, **options: Any) -> Iterator[Timer]:
    """`name` is that of a class, as `module:Class`."""
    with closing(pkgutil.resolve_name(name)(workload.factories, **options)) as envs:
        envs.reset()
        yield _stepping(envs.step, workload)


@contextmanager
def tianshou(workload: Workload, name: str, **options: Any) -> Iterator[Timer]:
    with closing(pkgutil.resolve_name(name)(workload.factories, **options)) as envs:
        envs.reset()

        def step(actions: Any) -> Any:
            result = envs.step(actions)
            if len(ended := np.flatnonzero(result[2] | result[3])):  # As its Collector does.
                envs.reset(ended)
            return result

        yield _stepping(step, workload)


@contextmanager
def torch_ac(workload: Workload, name: str, **options: Any) -> Iterator[Timer]:
    with mock.patch("multiprocessing.set_start_method"):  # torch-ac calls it on import.
        kind = pkgutil.resolve_name(name)
    others = set(multiprocessing.active_children())
    with closing(kind([factory() for factory in workload.factories], **options)) as envs:
        own = set(multiprocessing.active_children()) - others
        envs.reset()
        yield _stepping(envs.step, workload)
    for process in own:  # The original has no way to end them.
        process.terminate()
        process.join()


@contextmanager
def textworld_batch(workload: Workload) -> Iterator[Timer]:
    envs = importlib.import_module("textworld.envs.batch").AsyncBatchEnv(workload.factories, True)
    envs.reset()
    yield _stepping(envs.step, workload)
    envs.envs.clear()  # It has no other way to end its workers.


@contextmanager
def pufferlib(workload: Workload, workers: int) -> Iterator[Timer]:
    """With no workers, its serial backend."""
    puffer = importlib.import_module("pufferlib")

    def make(buf: Any = None, seed: int = 0) -> Any:
        return puffer.emulation.GymnasiumPufferEnv(env_creator=workload.factory, buf=buf)

    options = {"backend": "Multiprocessing", "num_workers": workers, "overwork": True}
    options = options if workers else {"backend": "Serial"}
    with closing(puffer.vector.make(make, num_envs=workload.envs, **options)) as envs:
        envs.reset(seed=0)
        timer = _stepping(envs.step, workload)

        def time_then_rest(seconds: float) -> float:
            result = timer(seconds)
            time.sleep(0.55 if workers else 0)  # Its workers spin on for half a second.
            return result

        time_then_rest(0.01)
        yield time_then_rest


@contextmanager
def floor(workload: Workload, workers: int, use_caller: bool) -> Iterator[Timer]:
    with closing(Floor(workload, workers, use_caller)) as loop:
        yield _stepping(loop.step, workload)


class _FreeRunner:
    """Some of a workload's envs, in a plain loop."""

    def __init__(self, workload: Workload, share: range) -> None:
        self._envs = {index: workload.factory() for index in share}
        self._actions = itertools.cycle(workload.actions)
        self._flags = slice(2, 3 if workload.is_text else 4)
        self._done = dict.fromkeys(share, True)

    def steps_per_second(self, seconds: float) -> float:
        return len(self._envs) / seconds_per_call(self._step, seconds)

    def _step(self) -> None:
        actions = next(self._actions)
        for index, env in self._envs.items():
            if self._done[index]:  # As in the batches, a reset takes the place of a step.
                env.reset()
                self._done[index] = False
            else:
                self._done[index] = any(env.step(actions[index])[self._flags])


@contextmanager
def limit(workload: Workload) -> Iterator[Timer]:
    """The envs running free, one process for each core, with no communication."""
    cores = usable_cores()
    backend = remoteobj.ProcessBackend(environ={"OMP_NUM_THREADS": "1"})
    with ExitStack() as stack:
        shares = [range(core, workload.envs, cores) for core in range(cores)]
        factories = [partial(_FreeRunner, workload, share) for share in shares]
        runners = [stack.enter_context(remoteobj.ChildProxy(f, backend=backend)) for f in factories]

        def timer(seconds: float) -> float:
            rates = [runner.call("steps_per_second", seconds) for runner in runners]
            return float(workload.envs / sum(rate.result() for rate in rates))

        yield timer


@contextmanager
def our_call(method: str, after_async: bool = False, **options: Any) -> Iterator[Timer]:
    with remoteobj.ChildProxy(Target, **options) as proxy:
        if after_async:
            proxy.call_sync("pause")
        yield partial(seconds_per_call, partial(proxy.call_sync, method, 1))


def _using(target: Any, use: str, lend: Callable[[Any], Any] = lambda value: value) -> Timer:
    if use == "callback":
        return lambda seconds: (
            seconds_per_call(lambda: target.repeat(lend(abs), 100), seconds) / 100
        )
    if use == "fresh array":
        return partial(seconds_per_call, lambda: target.fresh_array(1))
    if use == "call":
        return partial(seconds_per_call, lambda: target.small(1))
    return partial(seconds_per_call, partial(next, iter(target.count())))


@contextmanager
def our_stream() -> Iterator[Timer]:
    with remoteobj.ChildProxy(Target) as proxy:
        yield _using(SimpleNamespace(count=partial(proxy.stream, "count")), "next")


@contextmanager
def our_live(use: str) -> Iterator[Timer]:
    with remoteobj.ChildProxy(Target) as proxy:
        yield _using(proxy.live, use, remoteobj.lend)


@contextmanager
def pool_calls(is_ours: bool, at_once: int) -> Iterator[Timer]:
    """Two workers get `at_once` small calls, which are then collected."""
    with remoteobj.ProxyPool(Target, 2) if is_ours else ProcessPoolExecutor(2) as pool:
        submit: Any = (
            partial(pool.call, "small")
            if isinstance(pool, remoteobj.ProxyPool)
            else lambda number: pool.submit(abs, number)
        )

        def work() -> None:
            for future in list(map(submit, range(at_once))):
                future.result()

        yield lambda seconds: seconds_per_call(work, seconds) / at_once


@contextmanager
def rpyc_obj(use: str) -> Iterator[Timer]:
    import rpyc

    def serve(end: socket.socket) -> None:
        service = type("Service", (Target, rpyc.Service), {})
        rpyc.connect_stream(
            rpyc.SocketStream(end), service, {"allow_public_attrs": True}
        ).serve_all()

    ours, theirs = socket.socketpair()
    with theirs:
        (server := multiprocessing.get_context("fork").Process(target=serve, args=[theirs])).start()
    with closing(rpyc.connect_stream(rpyc.SocketStream(ours))) as connection:
        yield _using(connection.root, use)
    server.join()


@contextmanager
def round_trip(library: str, size: int) -> Iterator[Timer]:
    value = importlib.import_module(library).ones(size // 8, dtype=float)
    with remoteobj.ChildProxy(Target) as proxy:
        yield partial(seconds_per_call, partial(proxy.call_sync, "small", value))


@contextmanager
def starting_pool(size: int) -> Iterator[Timer]:
    factory = partial(importlib.import_module("torch.nn").Linear, 512, 512)

    def timer(_: float) -> float:
        start = perf_counter()
        with remoteobj.ProxyPool(factory, size):
            return perf_counter() - start

    yield timer


@contextmanager
def our_result(size: int) -> Iterator[Timer]:
    with remoteobj.ChildProxy(lambda: [np.ones(size, np.uint8)]) as proxy:
        yield partial(seconds_per_call, partial(proxy.call_sync, "__getitem__", 0))


@contextmanager
def one_copy(size: int) -> Iterator[Timer]:
    yield partial(seconds_per_call, np.ones(size, np.uint8).copy)


@contextmanager
def our_pinned_call(apart: bool) -> Iterator[Timer]:
    """A small call, with the caller and the worker on two cores or on one."""
    cores = sorted(os.sched_getaffinity(0))
    with remoteobj.ChildProxy(Target) as proxy:
        proxy.apply_sync(lambda _: os.sched_setaffinity(0, [cores[-1 if apart else 0]]))

        def timer(seconds: float) -> float:
            os.sched_setaffinity(0, cores[:1])
            try:
                return seconds_per_call(partial(proxy.call_sync, "small", 1), seconds)
            finally:
                os.sched_setaffinity(0, cores)

        yield timer


@contextmanager
def textworld_call(method: str) -> Iterator[Timer]:
    child = importlib.import_module("textworld.envs.batch.batch_env")._ChildEnv(Target)
    yield partial(seconds_per_call, partial(child.call_sync, method, 1))
    del child  # The import keeps this frame alive, and later forks would each try to end the child.


@contextmanager
def manager_call(method: str) -> Iterator[Timer]:
    BaseManager.register("Target", Target)
    manager: Any
    with BaseManager() as manager:
        yield partial(seconds_per_call, partial(getattr(manager.Target(), method), 1))


@contextmanager
def _in_a_small_script(statement: str) -> Iterator[Timer]:
    """Time `statement` in a process without the benchmark's imports, which `spawn` would repeat."""
    code = (
        "import multiprocessing, sys, time; from remoteobj import ChildProxy\n"
        "for _ in sys.stdin:\n"
        f"    start = time.perf_counter(); {statement}\n"
        "    print(time.perf_counter() - start, flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE) as script:

        def timer(_: float) -> float:
            assert script.stdin and script.stdout
            os.write(script.stdin.fileno(), b"\n")
            return float(script.stdout.readline())

        yield timer


def starting_proxy() -> AbstractContextManager[Timer]:
    return _in_a_small_script("ChildProxy(list).close()")


def starting_manager() -> AbstractContextManager[Timer]:
    return _in_a_small_script("multiprocessing.get_context('spawn').Manager().shutdown()")
