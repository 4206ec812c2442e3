"""What a batch and its shards say to each other, beside the table. A shard is one worker's envs.

    ShardProxy ── step, or collect for a step that the table began ──> EnvShard
               <─ Rows, or a Report if more than stepping happened
               ── query ─────────────────────────────────────────────>
               <─ Values, or a Report if any env failed
               ── reset, seed, run, resume, describe, take_over ─────>
               <─ Report

Every value of the user's in here is frozen (see `frozen.py`), so a message can be kept.
"""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, get_args

from remoteobj._host.verbs import Arguments, Verb
from remoteobj._step.frozen import Frozen, thaw
from remoteobj._step.rows import Extras, Rows
from remoteobj._wire.exceptions import Failure
from remoteobj._wire.serialize import atoms_only

Effect = Literal["load", "seed", "reset", "step"]
EFFECTS = frozenset(get_args(Effect))
Finding = Literal["overdue"]  # What the caller warns of, once.


class Phase(Enum):
    """Where an env is in its episode."""

    NEEDS_RESET = auto()
    RUNNING = auto()
    ENDING = auto()  # Its episode is over, by a step or a crash, but no row has said so yet.
    ENDED = auto()


class Ending(NamedTuple):
    """The frozen last result of an episode."""

    obs: Frozen
    reward: Frozen
    flags: int
    info: Frozen
    extras: Extras


class Progress(NamedTuple):
    """What an env that is recycled hands on to the next."""

    phase: Phase
    ending: Ending | None
    kept_options: Frozen
    seconds: float


class Api(NamedTuple):
    """What the caller must know of an env's dialect."""

    name: str | None  # `None` until a plain class has shown which it is.
    tells_truncation: bool
    by_agent: bool
    is_async: bool = False


class SeedState(NamedTuple):
    value: int  # The last seed that the env was given.
    is_new: bool  # No reset has used it yet.


@atoms_only
class Report(NamedTuple):
    """The answer to anything but a clean step. It speaks of the envs that the command was for.

    Its named tuples are bare ones, so that it can be marshalled unless it has errors or progress.
    """

    rows: tuple[Any, ...]  # `Rows`.
    values: dict[int, Frozen]
    errors: dict[int, Failure]
    effects: dict[int, Effect]  # What a generic command really did.
    seeds: dict[int, tuple[int, bool]]  # `SeedState`s.
    needs_reset: list[int]
    unseedable: list[int]
    apis: dict[tuple[Any, ...], int]  # Each `Api`, with the first env that has it.
    findings: list[Finding]
    # Unless this is empty, the shard is spent: the command is for the one that replaces it.
    progress: dict[int, Progress]
    # An env that keeps failing. The shard is then spent too, and is treated as if it had crashed.
    broken_env: int | None = None


@atoms_only
class Values(NamedTuple):
    """The answer to a query that went well in every env."""

    by_env: dict[int, Frozen]


class EnvCommand(NamedTuple):
    """A generic command for one env."""

    verb: Verb
    path: str
    arguments: Frozen  # Positional and keyword ones, as a pair; or `None` if there are none.
    keep: int = 0  # See `Call.keep`.
    soft_timeout: float = math.inf
    # These two are for a setting: see `_workers/settings.py`. No other command has a topic.
    topic: str = ""
    size: int = 0


class ResetArguments(NamedTuple):
    seed: int | None
    options: Frozen


class EnvState(NamedTuple):
    """What a new env needs in order to carry on from another."""

    latest: Rows  # With nothing in a slot.
    commands: list[EnvCommand]
    seed: int | None
    progress: Progress | None  # A copy has its own.
    tells_truncation: bool  # A rebuilt plain class has yet to show that again.
    crash: Frozen = None  # The error with which the former worker was lost, if it was.


def thaw_arguments(frozen: Frozen) -> Arguments:
    """A new copy of a command's `arguments`."""
    if frozen is None:
        return (), {}
    args, kwargs = thaw(frozen)
    return args, kwargs
