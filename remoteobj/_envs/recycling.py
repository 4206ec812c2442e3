"""Decides when a shard with `recycle_after` gives way to a new worker.

A recycling must not change any result, so it can only happen while no env is in mid-episode. The
shard picks that moment itself, which then depends on nothing but the order of its commands.

A shard is *due* once it has begun `recycle_after` episodes. A due shard is *spent* when all its
envs are about to load or reset. Instead of doing so, it reports each env's `Progress`, and the
caller sends the same command to a new worker.
"""

from __future__ import annotations

from itertools import repeat
from typing import Any

from remoteobj._envs.config import EnvConfig
from remoteobj._envs.dispatch import Dispatcher
from remoteobj._envs.runner import ENDED, ENDING, EnvRunner
from remoteobj._envs.writer import RowWriter
from remoteobj._host.paths import has_path
from remoteobj._step.loop import step_rows
from remoteobj._step.messages import EnvCommand, Progress
from remoteobj._step.rows import SECONDS_AT

_OVERDUE_FACTOR = 4  # The user is warned once a shard has begun so many times its episodes.


class Recycler:
    def __init__(self, dispatcher: Dispatcher, config: EnvConfig, recycle_after: int) -> None:
        self._dispatcher = dispatcher
        self._auto_reset = config.auto_reset
        self._recycle_after = recycle_after
        self._has_reported_overdue = False

    def is_due(self, env_count: int) -> bool:
        """Whether a command for so many envs may find the shard spent. It must be for them all."""
        dispatcher = self._dispatcher
        is_for_all = env_count == len(dispatcher.runners)
        return is_for_all and dispatcher.episodes_begun >= self._recycle_after

    def is_overdue(self) -> bool:
        """Whether the envs have long failed to begin their episodes at the same time."""
        # The first episode of each env counts too, and may alone be more than `recycle_after`.
        expected = self._recycle_after + len(self._dispatcher.runners)
        return self._dispatcher.episodes_begun > _OVERDUE_FACTOR * expected

    def is_spent_by(self, commands: list[EnvCommand]) -> bool:
        """Whether these generic commands, one for each of some envs, find the shard spent."""
        verb = commands[0].verb
        path = commands[0].path
        if verb not in ("call", "invoke", "invoke_async") or path not in ("load", "reset"):
            return False
        runners = self._dispatcher.runners.values()
        return self.is_due(len(commands)) and all(has_path(runner.env, path) for runner in runners)

    def step(self, out: RowWriter, runners: list[EnvRunner], actions: Any) -> None:
        """Step the envs. If they would all be reset automatically, set `out.is_spent` instead."""
        if not (self._auto_reset and self.is_due(len(runners))):
            self._dispatcher.run(out, step_rows, zip(runners, actions))
        elif self._step_until_resets(out, runners, actions):
            out.is_spent = True
            out.needs_report = True
        if not self._has_reported_overdue and self.is_overdue():
            self._has_reported_overdue = True
            out.needs_report = True

    def _step_until_resets(self, out: RowWriter, runners: list[EnvRunner], actions: Any) -> bool:
        """Return whether the step has stopped at a point where every env is about to be reset."""
        if all(runner.phase is ENDED for runner in runners):
            return True
        # With "same_step", that point lies between the endings and their resets.
        out.defers_endings = self._auto_reset == "same_step"
        self._dispatcher.run(out, step_rows, zip(runners, actions))
        out.defers_endings = False
        deferred = [runner for runner in runners if runner.phase is ENDING]
        if len(deferred) == len(runners):
            return True
        # A step of an env that is ENDING needs no action: it reports the ending, and resets.
        self._dispatcher.run(out, step_rows, zip(deferred, repeat(None)))
        return False


def progress_of(runner: EnvRunner) -> Progress:
    return Progress(runner.phase, runner.ending, runner.kept_options, runner.floats[SECONDS_AT])
