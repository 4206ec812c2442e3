"""Runs one command in several envs of a shard, as if each env had the process to itself.

Every command of a shard goes through `Dispatcher.run`, which sees to it that:

- One env's error never stops the others.
- Each env runs with its own global random streams, and the process gets its own back afterwards.
- The coroutines of async envs are awaited together, once every env has begun.
- A log record can say which env it came from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CoroutineType
from typing import Any

from remoteobj._envs.awaiting import await_all
from remoteobj._envs.global_rng import IsolatedStreams, Streams
from remoteobj._envs.runner import EnvRunner
from remoteobj._envs.writer import RowWriter
from remoteobj._host.host import Host
from remoteobj._host.running import running
from remoteobj._wire.exceptions import Failure

# Each env's runner, with that env's argument.
Pairs = Iterator[tuple[EnvRunner, Any]]
# Does a command's work in one env, given its argument. It returns a value or a coroutine for one.
Action = Callable[[EnvRunner, RowWriter, Any], Any]
# Goes through the pairs. It sets `out.runner` for each, and leaves coroutines in `out.waiting`.
Loop = Callable[[RowWriter, Pairs], None]


class Dispatcher:
    """Has a shard's runners, and knows which env is running."""

    def __init__(self, host: Host, isolation: IsolatedStreams | None) -> None:
        self.runners: dict[int, EnvRunner] = {}
        self.streams_of: dict[int, Streams] = {}  # An env has these before it has a runner.
        self.episodes_begun = 0  # By all the envs, since they were built.
        self._host = host
        # This is `None` if no streams are ever switched.
        self._isolation = isolation if isolation and isolation.must_switch else None
        self._out = RowWriter(False)  # That of the command which is running, if one is.
        self._entered_env: int | None = None  # The env that is running, outside a `Loop`.

    def run(self, out: RowWriter, loop: Loop, pairs: Pairs) -> dict[int, Any] | None:
        """Run `loop` to its end, and await what it has left waiting. Errors go to `out`.

        If anything was awaited, return its values by env. Hot path: each step comes through here.
        """
        isolation = self._isolation
        outer_out = self._out  # A signal handler may send a command during another.
        outer_streams = None
        try:
            self._out = out
            if isolation:
                out.switchboard = isolation.switchboard
                outer_streams = isolation.begin()
            while True:
                try:
                    loop(out, pairs)
                    break
                except self._host.interruption:
                    raise
                except BaseException as error:
                    if out.runner is None:  # No env has begun, so a signal handler has raised.
                        raise
                    out.fail(out.runner.id, Failure(error))  # The loop goes on with the next env.
            values = self._await_waiting(out) if out.waiting else None
            # Ctrl-C: the streams go back here and again below, so that one of the two gets through.
            if isolation and outer_streams:
                isolation.end(outer_streams)
                outer_streams = None
            return values
        finally:
            self._out = outer_out
            self._entered_env = None
            out.runner = None
            if outer_streams:
                self.end(outer_streams)
            while out.waiting:  # The command was interrupted, and no later one may await these.
                _, coroutine = out.waiting.popitem()
                coroutine.close()
            self.episodes_begun += out.episodes_begun
            out.episodes_begun = 0

    def for_each(
        self, out: RowWriter, action: Action, runners: list[EnvRunner], arguments: Iterable[Any]
    ) -> dict[int, Any]:
        """Run `action` in each env with its argument. Return the values of those that succeed."""
        values: dict[int, Any] = {}
        awaited = self.run(out, partial(_run_actions, action, values), zip(runners, arguments))
        if awaited:
            values.update(awaited)
        return values

    def begin(self) -> Streams | None:
        """Prepare to `enter` envs outside `run`. Return the streams that `end` must put back."""
        return self._isolation.begin() if self._isolation else None

    def enter(self, env: int) -> None:
        """Make `env` the one that is running."""
        self._entered_env = env
        if self._isolation:
            self._isolation.switchboard.load(self.streams_of[env])

    def end(self, outer_streams: Streams | None) -> None:
        self._entered_env = None
        if self._isolation and outer_streams:
            self._isolation.end(outer_streams)

    def running_env(self) -> int | None:
        """The env whose code this thread is running, if any."""
        if running.host is not self._host:  # This is another thread.
            return None
        if self._entered_env is not None:
            return self._entered_env
        runner = self._out.runner
        return runner.id if runner else None

    def renumber(self, ids: list[int]) -> None:
        """Give the envs new ids, in order. A snapshot's copy may take the place of any env."""
        self.runners = dict(zip(ids, self.runners.values()))
        self.streams_of = dict(zip(ids, self.streams_of.values()))
        for env, runner in self.runners.items():
            runner.id = env
            runner.seeder.renumber(env)

    def _await_waiting(self, out: RowWriter) -> dict[int, Any]:
        waiting = {
            env: (self.runners[env].own_context(), coroutine)
            for env, coroutine in out.waiting.items()
        }
        outcomes = await_all(self._host, waiting, self.enter)
        out.waiting = {}
        values = {}
        for env, outcome in outcomes.items():
            if type(outcome) is Failure:
                out.fail(env, outcome)
            else:
                values[env] = outcome
        return values


def _run_actions(action: Action, values: dict[int, Any], out: RowWriter, pairs: Pairs) -> None:
    """The `Loop` of every command but a step, which has `step_rows`."""
    switchboard = out.switchboard
    for runner, argument in pairs:
        out.runner = runner
        if switchboard:
            switchboard.load(runner.streams)
        if runner.context is None:
            value = action(runner, out, argument)
        else:
            value = runner.context.run(action, runner, out, argument)
        if type(value) is CoroutineType:
            out.waiting[runner.id] = value
        else:
            values[runner.id] = value
