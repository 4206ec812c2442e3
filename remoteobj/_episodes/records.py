"""What is known of episodes: the public `Episode`, and the records from which those are made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from remoteobj._episodes import rows
from remoteobj._episodes.access import Setting, Version
from remoteobj._episodes.plan import Start
from remoteobj._episodes.rows import Rows
from remoteobj._step.frozen import Frozen, thaw


@dataclass(frozen=True)
class Episode:
    """One episode of `Episodes`, as it ended or as it is so far. Later steps do not change it."""

    number: int
    """Its place in the order in which episodes begin, from 0."""
    env: int
    """The id of the env that plays it."""
    game: Any
    """Its item of `games`, or `None`."""
    options: Any
    """Its item of `options`, or `None`."""
    seed: int
    """The seed of its reset."""
    actions: list[Any] = field(repr=False)
    """The action of each step that the env completed."""
    length: int
    """How many steps the env completed."""
    total_reward: float
    """The sum of its rewards, over all agents. For TextWorld, the score."""
    terminated: bool
    """Whether it came to its own end. For PettingZoo, whether all its last agents did."""
    truncated: bool
    """Whether it was cut short: by a time limit, a crash or an error."""
    crashed: bool
    """Whether it ended because its worker was lost."""
    info: dict[Any, Any] = field(repr=False)
    """The info of its last step, or of its reset."""


Episode.__module__ = "remoteobj"  # So that the user's pickles of episodes name no private module.


@dataclass
class Recording:
    """All that an env has been sent for its running episode, so that it can be sent again."""

    start: Start
    settings: list[Setting]  # Those that the env had at its reset.
    steps_before: int  # The env's count of steps at its reset.
    # During a step, this is one longer than the episode's length in `Progress.results`.
    actions: list[Frozen] = field(default_factory=list)
    later_settings: list[tuple[int, Setting]] = field(default_factory=list)  # After so many steps.
    _shown_actions: list[Any] = field(default_factory=list)

    def record_setting(self, setting: Setting, steps_taken: int) -> None:
        # After Ctrl-C, the batch may report the same setting again.
        if not self.later_settings or self.later_settings[-1][1] is not setting:
            self.later_settings.append((steps_taken - self.steps_before, setting))

    def so_far(self, results: Rows, env: int) -> Episode:
        length = rows.length(results, env)
        # A policy may ask at every step, so each action is copied for it only once.
        self._shown_actions += thaw(self.actions[len(self._shown_actions) : length])
        return _episode(
            self.start,
            env,
            self._shown_actions[:length],
            rows.total_reward(results, env),
            rows.info(results, env),
        )

    def ended(self, results: Rows, env: int) -> Episode:
        ending = rows.ending_in(results, env)
        assert ending is not None
        return _episode(
            self.start,
            env,
            thaw(self.actions[: rows.length(results, env)]),
            rows.total_reward(results, env),
            ending.info,
            terminated=all(_each_agent(ending.terminated)),
            truncated=any(_each_agent(ending.truncated)),
            crashed=ending.crashed,
        )


class Progress(NamedTuple):
    """The run after a whole `reset` or `step`. The next one replaces it in a single assignment."""

    results: Rows  # A row for each env in use, as the user was given it.
    recordings: dict[int, Recording]  # By env, for those that are running, in the rows' order.
    versions: list[Version]  # For each of those envs.
    next_number: int
    ended: list[Episode]


def crashed_at_start(start: Start, env: int) -> Episode:
    return _episode(start, env, [], 0.0, {}, truncated=True, crashed=True)


def _episode(
    start: Start,
    env: int,
    actions: list[Any],
    total_reward: float,
    info: dict[Any, Any],
    terminated: bool = False,
    truncated: bool = False,
    crashed: bool = False,
) -> Episode:
    return Episode(
        number=start.number,
        env=env,
        game=start.game,
        options=start.options,
        seed=start.seed,
        actions=actions,
        length=len(actions),
        total_reward=total_reward,
        terminated=terminated,
        truncated=truncated,
        crashed=crashed,
        info=info,
    )


def _each_agent(flags: Any) -> Iterable[bool]:
    if isinstance(flags, Mapping):
        return list(flags.values()) or [False]
    return [flags]
