"""`python -m remoteobj tune`, which finds the fastest layout for an env on this machine.

A *layout* is a choice of `SyncBatch` or `AsyncBatch`, with a number of workers. The command builds
a batch in each likely layout, steps them all with random actions, and prints a table of speeds.
"""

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
_ACTION_SETS = 64  # Actions are sampled in advance and then repeated, so sampling is not timed.
_SERIAL = "SyncBatch(env_fns)"  # The layout that speed-ups are relative to.
_BAR_WIDTH = 30
_EXIT_AFTER_CTRL_C = 130  # What a shell reports for a command that SIGINT has ended.


class _UnusableEnv(Exception):
    """The env cannot be timed. The message tells the user what to change."""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m remoteobj")
    commands = parser.add_subparsers(dest="command", required=True)
    tune = commands.add_parser("tune", help="time several layouts of a batch on an env")
    tune.add_argument("env", metavar="ENV", help="a Gymnasium id, or module:factory")
    tune.add_argument("-n", "--envs", type=int, default=16, help="batch size (default: 16)")
    tune.add_argument("--seconds", type=float, default=1.5, help="time per layout (default: 1.5)")
    options = parser.parse_args(argv)
    if options.envs < 1 or not options.seconds > 0:  # In this form, it refuses NaN too.
        tune.error("-n and --seconds must be above 0")
    try:
        factory = _find_factory(options.env)
        times = _measure(factory, options.envs, options.seconds)
    except _UnusableEnv as error:
        tune.error(str(error))
    except KeyboardInterrupt:
        sys.exit(_EXIT_AFTER_CTRL_C)
    _report(times, options.envs)


def _find_factory(name: str) -> Callable[[], Any]:
    """Return the factory for `module:factory`, `Env-v0`, or Gymnasium's `module:Env-v0`."""
    module, colon, attribute = name.partition(":")
    try:
        if colon and all(word.isidentifier() for word in attribute.split(".")):
            factory: Callable[[], Any] = pkgutil.resolve_name(name)
            if not callable(factory):
                raise TypeError("it is not callable")
            return factory
        gymnasium = importlib.import_module("gymnasium")
        if colon:  # Importing the module registers the env.
            importlib.import_module(module)
        gymnasium.spec(attribute or name)  # This raises for an unknown id.
    except Exception as error:
        raise _UnusableEnv(f"cannot find {name!r}: {error}") from error
    return partial(gymnasium.make, name)


def _layouts(envs: int) -> dict[str, Any]:
    """Return the constructor of each layout that is worth trying, by the code that calls it."""
    cores = usable_cores()
    layouts: dict[str, Any] = {_SERIAL: SyncBatch}

    candidates = (1, max(1, cores // 2), cores, 2 * cores, envs)
    for workers in sorted({min(count, envs) for count in candidates}):
        name = f"AsyncBatch(env_fns, workers={workers})"
        layouts[name] = partial(AsyncBatch, workers=workers)

    # With `use_caller`, the caller needs a core and at least one env.
    for workers in sorted({min(count, envs - 1) for count in (1, cores - 1)}):
        if workers > 0:
            name = f"AsyncBatch(env_fns, workers={workers}, use_caller=True)"
            layouts[name] = partial(AsyncBatch, workers=workers, use_caller=True)
    return layouts


def _measure(factory: Callable[[], Any], envs: int, seconds: float) -> dict[str, list[float]]:
    """Return each layout's seconds per step, in each round."""
    layouts = _layouts(envs)
    times: dict[str, list[float]] = {name: [] for name in layouts}
    steppers: dict[str, Work] = {}
    total = len(layouts) * (1 + _ROUNDS)  # Each layout is built once, and timed in each round.
    done = 0
    with ExitStack() as cleanup:
        cleanup.callback(print, file=sys.stderr)  # This ends the line of the progress bar.
        for name, make_batch in layouts.items():
            _show_progress(done, total)
            batch = cleanup.enter_context(make_batch([factory] * envs, auto_reset=True))
            steppers[name] = _stepper(batch)
            done += 1
        for name in round_robin(list(layouts), _ROUNDS):
            times[name].append(seconds_per_call(steppers[name], seconds / _ROUNDS))
            done += 1
            _show_progress(done, total)
    return times


def _stepper(batch: Batch) -> Work:
    """Reset a batch, and return a function that steps it with random actions."""
    infos = batch.reset(seed=0).infos
    space = batch.single_action_space
    if space is not None:
        action_sets = [[_sample(space) for _ in range(len(batch))] for _ in range(_ACTION_SETS)]
    elif "admissible_commands" in infos:  # A text game.
        action_sets = [[commands[0] for commands in infos["admissible_commands"]]]
    else:
        raise _UnusableEnv("the env needs an action_space, or admissible_commands in its infos")
    actions = itertools.cycle(_as_a_policy_would(action_set) for action_set in action_sets)
    return lambda: batch.step(next(actions))


def _as_a_policy_would(actions: list[Any]) -> Any:
    """Put the actions of one step in an array if they fit one, since a policy would give that."""
    stacked = stack(actions)
    return stacked if isinstance(stacked, np.ndarray) else actions


def _sample(space: Any) -> Any:
    """Sample one env's action. An env with several agents has a dict or a list of spaces."""
    if isinstance(space, dict):
        return {agent: each.sample() for agent, each in space.items()}
    if isinstance(space, list):
        return [each.sample() for each in space]
    return space.sample()


def _show_progress(done: int, total: int) -> None:
    # The bar is drawn here because this command must work with only the required packages.
    bar = "#" * (_BAR_WIDTH * done // total)
    print(f"\r[{bar:<{_BAR_WIDTH}}] {done}/{total}", end="", file=sys.stderr, flush=True)


def _report(times: dict[str, list[float]], envs: int) -> None:
    speedups = {name: median_ratio(times[_SERIAL], rounds) for name, rounds in times.items()}
    print(f"{'layout':<50}{'env steps/s':>12}{'speed-up':>10}")
    for name, rounds in times.items():
        steps_per_second = envs / statistics.median(rounds)
        print(f"{name:<50}{steps_per_second:>12,.0f}{speedups[name]:>9.2f}x")
    best = max(speedups, key=lambda name: speedups[name])
    print(f"\nFastest for {envs} envs on {usable_cores()} cores ({IN_USE}):\n")
    print(f"    remoteobj.{best}")
