"""The messages between a batch and its shards. A *shard* is the envs of one worker.

The caller's `ShardProxy` calls methods of the worker's `EnvShard`:

    method                                          answer
    step; or collect, for a step by the table       `Stepped`, or a `Report` if more has happened
    query                                           `Values`, or a `Report` if any env failed
    reset, seed, reseed, run, resume, describe,     `Report`
    take_over

An answer is marshalled if it can be, and so arrives as a bare tuple. Its last field, `kind`, says
which of the three classes it was.

Every value of the user's in a message is frozen (see `frozen.py`), so a message can be kept.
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

# What a generic command, such as `call("reset")`, can do to an env that the batch must follow.
Effect = Literal["load", "seed", "reset", "step"]
EFFECTS = frozenset(get_args(Effect))

# Something that a shard has found, and that the caller warns of once.
Finding = Literal["overdue"]

AnswerKind = Literal["stepped", "values", "report"]
KIND_AT = -1  # The index of an answer's `kind`.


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
    """How far an env has come, which the env that replaces it must know."""

    phase: Phase
    ending: Ending | None
    kept_options: Frozen  # The options for its automatic resets.
    seconds: float  # Spent inside its `step`.


class Api(NamedTuple):
    """What the caller must know of an env's dialect."""

    name: str | None  # `None` until an env of no known class has shown which API it has.
    tells_truncation: bool
    by_agent: bool  # Its results are dicts by agent, as PettingZoo's are.
    is_async: bool = False


class SeedState(NamedTuple):
    value: int  # The last seed that the env was given.
    is_new: bool  # No reset has used it yet.


@atoms_only
class Report(NamedTuple):
    """The answer to anything but an ordinary step or query, about the envs that it was for.

    Its named tuples are bare tuples, so that it can be marshalled unless it has errors or progress.
    """

    rows: tuple[Any, ...]  # `Rows`, for the envs that have a new result.
    values: dict[int, Frozen]  # What the command returned, by env.
    errors: dict[int, Failure]
    effects: dict[int, Effect]  # What a generic command really did.
    seeds: dict[int, tuple[int, bool]]  # `SeedState`s.
    needs_reset: list[int]
    unseedable: list[int]  # The envs that have no way to take the seed that they were given.
    apis: dict[tuple[Any, ...], int]  # Each `Api`, with the first env that has it.
    findings: list[Finding]
    # Unless this is empty, the shard is due to be recycled and has left the command undone. The
    # caller sends the same command to the shard that replaces it.
    progress: dict[int, Progress]
    # An env that keeps failing. The caller replaces the worker, as if it had crashed.
    broken_env: int | None = None
    kind: AnswerKind = "report"


@atoms_only
class Stepped(NamedTuple):
    """The answer to a step of which there is nothing to tell but its rows."""

    rows: tuple[Any, ...]  # `Rows`, as a bare tuple.
    kind: AnswerKind = "stepped"


@atoms_only
class Values(NamedTuple):
    """The answer to a query that went well in every env."""

    by_env: dict[int, Frozen]
    kind: AnswerKind = "values"


class EnvCommand(NamedTuple):
    """A *generic command* for one env: one of a proxy's, such as a `call`, a `get` or a `set`."""

    verb: Verb
    path: str
    arguments: Frozen  # The positional and keyword ones, as a pair; or `None` if there are none.
    keep: int = 0  # The number under which the worker keeps a result that stays there.
    soft_timeout: float = math.inf
    # These two are for a setting: see `_workers/settings.py`. No other command has a topic.
    topic: str = ""
    size: int = 0


def thaw_arguments(frozen: Frozen) -> Arguments:
    """A new copy of a command's `arguments`."""
    if frozen is None:
        return (), {}
    args, kwargs = thaw(frozen)
    return args, kwargs


class ResetArguments(NamedTuple):
    seed: int | None
    options: Frozen


class EnvState(NamedTuple):
    """What an env in a new worker needs in order to take over from a former env."""

    latest: Rows  # The former env's latest result, with nothing in a slot.
    commands: list[EnvCommand]  # The load and the settings to repeat.
    seed: int | None
    progress: Progress | None  # `None` for a snapshot's copy, which has its own.
    tells_truncation: bool  # A rebuilt env of no known class has yet to show that again.
    crash: Frozen = None  # The error with which the former worker was lost, if it was.
