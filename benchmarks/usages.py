"""The ways of using a batch other than a plain step, each beside a plain step or a peer."""

import itertools
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from benchmarks.contenders import Timer
from benchmarks.racing import Race
from remoteobj import AsyncBatch, Episodes, SyncBatch
from remoteobj._timing import seconds_per_call

ENVS = 16
Use = Callable[[Any, Any], object]  # Takes the envs, and an action for each.


class Masked(gymnasium.Wrapper[Any, Any, Any, Any]):
    level = 0

    def action_masks(self) -> Any:
        return np.ones(4, bool)


def _make(name: str) -> Any:
    return gymnasium.wrappers.RecordEpisodeStatistics(Masked(gymnasium.make(name)))


@contextmanager
def _using(name: str, build: Callable[..., Any], use: Use, **options: Any) -> Iterator[Timer]:
    with closing(_make(name)) as env:
        actions = np.array([env.action_space.sample() for _ in range(ENVS)])
    with closing(build([partial(_make, name)] * ENVS, **options)) as envs:
        envs.reset()
        if use is _step_by_halves:
            envs.send(actions)
        yield partial(seconds_per_call, partial(use, envs, actions))


def _step(envs: Any, actions: Any) -> None:
    envs.step(actions)


def _get(envs: Any, _: Any) -> None:
    envs.get("level")


def _get_attr(envs: Any, _: Any) -> None:
    envs.get_attr("level")


def _call(envs: Any, _: Any) -> None:
    envs.call("action_masks")


def _step_and_call(envs: Any, actions: Any) -> None:
    envs.step(actions)
    envs.call("action_masks")


def _step_and_env_method(envs: Any, actions: Any) -> None:
    envs.step(actions)
    envs.env_method("action_masks")


def _send_and_recv(envs: Any, actions: Any) -> None:
    envs.send(actions)
    envs.recv()


def _step_by_halves(envs: Any, actions: Any) -> None:
    for _ in range(2):
        ready = envs.recv(ENVS // 2)
        envs.send(actions[: ENVS // 2], ready.ids)


def races() -> Iterator[Race]:
    using = partial(_using, "CartPole-v1")
    serial: Any = partial(SyncBatch, auto_reset=True)
    shared: Any = partial(AsyncBatch, auto_reset=True, workers=1, use_caller=True)
    for name, build, ours, theirs, target in [
        ("SyncBatch.get", serial, _get, _get_attr, 0.15),
        ("SyncBatch.call", serial, _call, _call, 0.4),
        ("a step", shared, _step, _step, 1.5),
        ("a step and a call", shared, _step_and_call, _step_and_call, 1.0),
    ]:
        contenders = {name: using(build, ours), "SyncVectorEnv": using(SyncVectorEnv, theirs)}
        yield Race(f"usage: {name}", contenders, [(name, "SyncVectorEnv", target)], 0.06)

    two = partial(AsyncBatch, auto_reset=True, workers=2)
    recovery = {"on_error": "truncate", "on_crash": "restart", "timeout": 30}
    for name, contender, target in [
        ("send and recv", using(two, _send_and_recv), 0.85),
        ("by halves", using(two, _step_by_halves), 0.75),
        ("soft_timeout", using(two, _step, soft_timeout=5, timeout=30), 0.9),
        ("same_step", using(two, _step, auto_reset="same_step"), 0.9),
        ("on_error and on_crash", using(two, _step, **recovery), 0.9),
    ]:
        contenders = {name: contender, "our step": using(two, _step)}
        yield Race(f"usage: {name}", contenders, [(name, "our step", target)], 0.06)

    contenders = {"with": using(serial, _step), "without": using(serial, _step, isolate_rng=False)}
    yield Race("usage: isolate_rng", contenders, [("with", "without", 0.9)], 0.06)

    for layout, options in [
        ("a worker each", {}),
        ("use_caller", {"workers": 1, "use_caller": True}),
    ]:
        contenders = {
            "Episodes": _landing(partial(Episodes, seed=0), **options),
            "same_step": _landing(lambda batch: batch, auto_reset="same_step", **options),
        }
        yield Race(f"usage: Episodes, {layout}", contenders, [("Episodes", "same_step", 0.8)])

    contenders = {
        "SB3 drop-in": _masking("remoteobj.compat.sb3:SubprocVecEnv", workers=1, use_caller=True),
        "DummyVecEnv": _masking("stable_baselines3.common.vec_env:DummyVecEnv"),
    }
    yield Race("usage: action masks", contenders, [("SB3 drop-in", "DummyVecEnv", 1)], 0.06)


@contextmanager
def _landing(wrap: Callable[[AsyncBatch], Any], **options: Any) -> Iterator[Timer]:
    """LunarLander with random actions, which end an episode about every sixth step of the batch."""
    actions = itertools.cycle(np.random.default_rng(0).integers(4, size=(1000, ENVS)))
    env_fns = [partial(gymnasium.make, "LunarLander-v3")] * ENVS
    with AsyncBatch(env_fns, **options) as batch:
        envs = wrap(batch)
        envs.reset()
        yield partial(seconds_per_call, lambda: envs.step(next(actions)))


@contextmanager
def _masking(class_name: str, **options: Any) -> Iterator[Timer]:
    """What MaskablePPO does at each step."""
    build = pkgutil.resolve_name(class_name)
    with _using("LunarLander-v3", build, _step_and_env_method, **options) as timer:
        yield timer
