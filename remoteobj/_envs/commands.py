"""Runs a generic command in one env, and follows what it does to the env's episode.

A user can reach an env's `load`, `seed`, `reset` or `step` by any kind of call, as in
`batch.call("reset")` or `batch.envs[0].live.unwrapped.seed(1)`. The batch must notice, or it would
replay an episode that has since been reset, or rebuild the env with an old game or seed. Which of
those four a command is, if any, is its *effect*.
"""

from __future__ import annotations

from typing import Any, cast

from remoteobj._envs.awaiting import then
from remoteobj._envs.runner import ENDED, ENDING, NEEDS_RESET, RUNNING, EnvRunner
from remoteobj._envs.writer import RowWriter
from remoteobj._host.live import Outcome
from remoteobj._host.paths import get_path, has_path, layers
from remoteobj._host.verbs import CALLING, Args, Kwargs, describe, run
from remoteobj._step.messages import EFFECTS, Effect, EnvCommand, thaw_arguments


def effect_of(env: Any, command: EnvCommand) -> Effect | None:
    """Whether a command loads, seeds, resets or steps the env. Only this function decides that.

    The method must be that of the env or one of its wrappers: `curriculum.reset` has no effect.
    """
    parent, _, name = command.path.rpartition(".")
    if command.verb not in CALLING or name not in EFFECTS:
        return None
    if parent:
        if not has_path(env, parent):
            return None
        owner = get_path(env, parent)
        if not any(owner is layer for layer in layers(env)):
            return None
    return cast(Effect, name)


def run_command(
    runner: EnvRunner, out: RowWriter, command: EnvCommand, effect: Effect | None
) -> Any:
    """Return the command's result, or a coroutine for it. A reset or a step adds a row to `out`."""
    verb = command.verb
    path = command.path
    args, kwargs = thaw_arguments(command.arguments)
    given_seed = kwargs.get("seed")
    limited_run = runner.limiter.limited(run, runner.id, describe(verb, path), command.soft_timeout)
    if effect:
        _prepare(runner, path, effect)
    seed_argument = {}
    if effect == "reset" and given_seed is not None:
        if runner.isolation:
            runner.seeder.seed_streams(given_seed)
    elif path == effect == "reset" and not args:  # It gets any seed that is waiting.
        seed_argument = runner.seeder.seed_for_reset(runner.dialect)
    if effect and verb == "invoke":  # A wrapper's plain method may return the env's coroutine.
        verb = "invoke_async"

    def call_env(seed_argument: Kwargs) -> Any:
        kwargs.update(seed_argument)
        return limited_run(runner.env, verb, path, args, kwargs)

    def follow(result: Any) -> Any:
        value = result.box[0] if type(result) is Outcome else result
        if effect == "load":
            _after_load(runner, path)
        elif effect == "seed":
            _after_seed(runner, args, kwargs)
        elif effect == "reset":
            _after_reset(runner, out, path, value, given_seed)
        elif path == effect == "step":  # A step of an inner layer gets no row.
            _after_step(runner, out, value)
        return result

    result = then(seed_argument, call_env)
    return then(result, follow)


def _prepare(runner: EnvRunner, path: str, effect: Effect) -> None:
    if effect == "step" and (runner.phase is ENDING or runner.is_blank()):
        raise RuntimeError(f"env {runner.id} was rebuilt after a crash, and needs a reset()")
    if effect == "reset":
        runner.raise_rebuild_errors()
    if path == "reset" or (effect == "load" and has_path(runner.env, path)):
        runner.set_phase(NEEDS_RESET)  # The episode is over, even if the command fails.
        runner.attempt = effect
    if runner.isolation:
        runner.isolation.include_torch()


def _after_load(runner: EnvRunner, path: str) -> None:
    runner.attempt = None
    runner.rebuild_errors.pop(path, None)  # The former game no longer matters.
    if runner.dialect.forgets_seed_on_load:
        runner.seeder.record_forgotten()


def _after_seed(runner: EnvRunner, args: Args, kwargs: Kwargs) -> None:
    arguments = [*args, *kwargs.values()]
    if arguments:
        runner.seeder.record_given(arguments[0], is_new=True)


def _after_reset(runner: EnvRunner, out: RowWriter, path: str, value: Any, given_seed: Any) -> None:
    if given_seed is not None:
        runner.seeder.record_given(given_seed, is_new=False)
    if path == "reset":
        runner.record_reset(out, value)
    else:  # An inner layer's result need not be the env's, so it gets no row.
        runner.set_phase(RUNNING)


def _after_step(runner: EnvRunner, out: RowWriter, value: Any) -> None:
    runner.set_phase(RUNNING)
    out.defers_endings = True  # No automatic reset: the user resets the env, or the next step does.
    runner.record(out, value)
    ending = runner.ending
    if runner.phase is ENDING and ending:
        runner.set_phase(ENDED, ending)
        runner.add_ending_row(out, ending)
