"""What a worker tells the caller: rows, which travel in sheets, and news.

A row is one env's result. It is a plain tuple, for speed, and everything in it is frozen, so it
can be kept, replayed and turned into any number of results that the user may edit.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from remoteobj._wire.exceptions import Failure

Row = tuple[Any, ...]
# With a SLOT of 0 or more, the observation's arrays are on the board and OBS holds the rest.
# FINAL is `None`, or the observation and info with which an episode ended before a reset.
ENV, SLOT, OBS, REWARD, TERMINATED, TRUNCATED, INFO, MARKS, FINAL = range(9)
NO_SLOT = -1
DONE, REPLAYED, WAS_RESET, CRASHED = 1, 2, 4, 8  # The bits of MARKS.
IS_TERMINATED, IS_TRUNCATED = 16, 32  # A sheet keeps the flags among them.


def blank_row(env: int) -> Row:
    return env, NO_SLOT, None, 0.0, False, False, {}, 0, None


def with_own_obs(row: Row, frozen_obs: Any) -> Row:
    return row[ENV], NO_SLOT, frozen_obs, *row[REWARD:]


def was_stepped(marks: int) -> bool:
    """Whether the env's own `step` produced a row with these marks."""
    return not marks & (REPLAYED | CRASHED) and marks != WAS_RESET


class Api(NamedTuple):
    """What the caller must know of an env's dialect."""

    name: str | None  # `None` until a plain class has shown which it is.
    tells_truncation: bool
    by_agent: bool


@dataclass
class ShardReport:
    """All else that a reply may hold, by env. An uneventful step has none."""

    values: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    ready: dict[int, bool] = field(default_factory=dict)
    apis: dict[int, Api] = field(default_factory=dict)
    unseedable: list[int] = field(default_factory=list)
