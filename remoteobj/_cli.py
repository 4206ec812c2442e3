"""`python -m remoteobj tune`: find the fastest layout for an env on this machine."""

import argparse
import importlib
import itertools
import pkgutil
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from remoteobj._batch.batches import AsyncBatch, SyncBatch
from remoteobj._batch.interface import Batch
from remoteobj._step.collate import stack
from remoteobj._step.loop import IN_USE
from remoteobj._system.cores import usable_cores
from remoteobj._timing import Work, median_ratio, round_robin, seconds_per_call

_ROUNDS = 5
_ACTION_SETS = 64
_SERIAL = "SyncBatch(env_fns)"


class _Unusable(Exception):
    """The env cannot be timed; the message says what to change."""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m remoteobj")
    commands = parser.add_subparsers(dest="command", required=True)
    tune = commands.add_parser("tune", help="time several layouts of a batch on an env")
    tune.add_argument("env", metavar="ENV", help="a Gymnasium id, or module:factory")
    tune.add_argument("-n", "--envs", type=int, default=16, help="batch size (default: 16)")
    tune.add_argument("--seconds", type=float, default=1.5, help="time per layout (default: 1.5)")
    options = parser.parse_args(argv)
    if options.envs < 1 or not options.seconds > 0:
        tune.error("-n and --seconds must be above 0")
    try:
        times = _measure(_find_factory(options.env), options.envs, options.seconds)
    except _Unusable as error:
        tune.error(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    _report(times, options.envs)


def _find_factory(name: str) -> Callable[[], Any]:
    module, colon, attribute = name.partition(":")
    try:
        if colon and all(part.isidentifier() for part in attribute.split(".")):
            factory: Callable[[], Any] = pkgutil.resolve_name(name)
            if not callable(factory):
                raise TypeError("it is not callable")
            return factory
        gymnasium = importlib.import_module("gymnasium")
        if colon:  # Gymnasium's own `module:Env-v0`.
            importlib.import_module(module)
        gymnasium.spec(attribute or name)
    except Exception as error:
        raise _Unusable(f"cannot find {name!r}: {error}") from error
    return partial(gymnasium.make, name)


def _measure(factory: Callable[[], Any], envs: int, seconds: float) -> dict[str, list[float]]:
    """Seconds per step of each layout, in each round."""
    cores = usable_cores()
    counts = sorted({min(count, envs) for count in (1, cores // 2 or 1, cores, 2 * cores, envs)})
    layouts: dict[str, Any] = {_SERIAL: SyncBatch}
    layouts |= {f"AsyncBatch(env_fns, workers={n})": partial(AsyncBatch, workers=n) for n in counts}
    for n in sorted({min(count, envs - 1) for count in (1, cores - 1)} - {0}):
        name = f"AsyncBatch(env_fns, workers={n}, use_caller=True)"
        layouts[name] = partial(AsyncBatch, workers=n, use_caller=True)
    total = len(layouts) * (1 + _ROUNDS)
    times: dict[str, list[float]] = {name: [] for name in layouts}
    steppers: dict[str, Work] = {}
    with ExitStack() as batches:
        batches.callback(print, file=sys.stderr)
        for name, layout in layouts.items():
            _show_progress(len(steppers), total)
            steppers[name] = _stepper(batches.enter_context(layout([factory] * envs, True)))
        for done, name in enumerate(round_robin(list(layouts), _ROUNDS), len(layouts) + 1):
            times[name].append(seconds_per_call(steppers[name], seconds / _ROUNDS))
            _show_progress(done, total)
    return times


def _stepper(batch: Batch) -> Work:
    """A function that steps `batch` with random actions."""
    infos = batch.reset(seed=0).infos
    space = batch.single_action_space
    if space is None and "admissible_commands" in infos:
        action_sets = [[commands[0] for commands in infos["admissible_commands"]]]
    elif space is None:
        raise _Unusable("the env needs an action_space, or admissible_commands in its infos")
    else:
        action_sets = [[_sample(space) for _ in range(len(batch))] for _ in range(_ACTION_SETS)]
    actions = itertools.cycle(map(_as_a_policy_would, action_sets))
    return lambda: batch.step(next(actions))


def _as_a_policy_would(actions: list[Any]) -> Any:
    stacked = stack(actions)
    return stacked if isinstance(stacked, np.ndarray) else actions


def _sample(space: Any) -> Any:
    if isinstance(space, dict):  # By agent.
        return {agent: each.sample() for agent, each in space.items()}
    return [each.sample() for each in space] if isinstance(space, list) else space.sample()


def _show_progress(done: int, total: int) -> None:
    # Drawn here because this command must work with only the required packages.
    filled = 30 * done // total
    print(f"\r[{'#' * filled:<30}] {done}/{total}", end="", file=sys.stderr, flush=True)


def _report(times: dict[str, list[float]], envs: int) -> None:
    speedups = {name: median_ratio(times[_SERIAL], each) for name, each in times.items()}
    print(f"{'layout':<50}{'env steps/s':>12}{'speed-up':>10}")
    for name, each in times.items():
        print(f"{name:<50}{envs / statistics.median(each):>12,.0f}{speedups[name]:>9.2f}x")
    best = max(speedups, key=speedups.__getitem__)
    print(
        f"\nFastest for {envs} envs on {usable_cores()} cores ({IN_USE}):\n\n    remoteobj.{best}"
    )
