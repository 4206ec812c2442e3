"""How the envs of a new worker carry on from those of a former worker.

After a crash or a recycling, the factories have built each env again, and it knows nothing of its
past. The caller sends an `EnvState` for it, and `EnvShard.take_over` then goes through three
stages, each in all its envs:

1. `adopt_result` gives the env its latest row, and with that its counts.
2. `repeat_setting` loads its game again, and applies each remembered setting.
3. `restore_progress` gives it a seed and its phase. An episode that was running has been lost,
   and an ending that was being replayed keeps its values.

A snapshot's copy is not built again, and has its own past. Only the first stage changes it.

Each stage is an `Action`: see `dispatch.py`.
"""

from __future__ import annotations

from typing import Any

from remoteobj._envs.awaiting import then
from remoteobj._envs.commands import effect_of, run_command
from remoteobj._envs.runner import ENDED, ENDING, NEEDS_RESET, EnvRunner
from remoteobj._envs.writer import RowWriter
from remoteobj._errors import WorkerDied
from remoteobj._host.paths import set_path
from remoteobj._step.frozen import Frozen
from remoteobj._step.messages import Ending, EnvCommand, EnvState, thaw_arguments
from remoteobj._step.rows import COUNTED, CRASHED, SECONDS_AT, Extras, Rows
from remoteobj._wire.exceptions import add_note


def adopt_result(runner: EnvRunner, out: RowWriter, state: EnvState) -> None:
    runner.latest = state.latest, None
    runner.row[:] = state.latest.data
    runner.use_dialect(runner.dialect)  # The row is new, and the env's id may be.


def repeat_setting(runner: EnvRunner, out: RowWriter, command: EnvCommand | None) -> Any:
    """Apply one remembered setting to a rebuilt env. `None` pads the shorter lists in a shard."""
    if command is None:
        return None
    result = None
    if command.verb == "set":
        (value, _), _ = thaw_arguments(command.arguments)
        # An earlier `set`, which is now forgotten, may have created the attribute.
        set_path(runner.env, command.path, value, create=True)
    else:
        effect = effect_of(runner.env, command)
        unreported = RowWriter(out.is_local)
        result = run_command(runner, unreported, command, effect)

    def forget_error(_result: Any) -> None:
        # An earlier setting that this one overwrites may have needed a game that is gone.
        runner.rebuild_errors.pop(command.topic, None)

    return then(result, forget_error)


def record_error(runner: EnvRunner, command: EnvCommand, error: Exception) -> None:
    """Keep the error of a setting that could not be repeated, for the env's next reset to raise."""
    add_note(error, f"Raised while repeating {command.path} after a restart.")
    runner.rebuild_errors[command.topic] = error


def restore_progress(runner: EnvRunner, out: RowWriter, state: EnvState) -> None:
    progress = state.progress
    if progress is None:  # The env is a snapshot's copy.
        return
    runner.seeder.keep(state.seed, runner.dialect)
    if runner.isolation and state.seed is not None:  # Or they would repeat the former env's draws.
        runner.isolation.seed(state.seed)
    runner.kept_options = progress.kept_options
    runner.floats[SECONDS_AT] = max(runner.floats[SECONDS_AT], progress.seconds)
    (last_reward,) = state.latest.own_rewards()
    reward = runner.freeze_reward(last_reward)  # This also gives a reward of 0 the right shape.
    if state.crash is None or progress.phase is NEEDS_RESET:
        runner.set_phase(progress.phase, progress.ending)
        return
    if progress.phase is ENDED and runner.replays_endings():
        ending = runner.as_replay(_ending_in(state.latest, reward))
    else:  # Its episode, or the one that it was about to begin, was lost with its process.
        ending = runner.cut_short(state.latest, CRASHED, state.tells_truncation)
    ending.extras["crash"] = state.crash
    runner.set_phase(ENDING, ending)


def _ending_in(latest: Rows, reward: Frozen) -> Ending:
    """The ending in the env's latest result, marked as CRASHED because the env's state is gone."""
    (env,) = latest.ids
    extras = latest.extras.get(env, Extras()).copy()
    extras.pop("reward", None)  # An `Ending` has even an unusual reward in its own field.
    return Ending(
        obs=latest.obs.get(env),
        reward=reward,
        flags=(latest.row(env).flags & ~COUNTED) | CRASHED,
        info=latest.infos.get(env, {}),
        extras=extras,
    )


def resume_step(runner: EnvRunner, out: RowWriter, _argument: Any) -> Any:
    """After the three stages, answer for a step that was lost with the former worker."""
    runner.raise_rebuild_errors()
    if runner.phase is not ENDING:
        raise WorkerDied(f"env {runner.id} lost this step with its worker", ids=[runner.id])
    return runner.report_ending(out)
