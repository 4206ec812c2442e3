"""The options of a batch that its shards must know. The caller sends them with the factories."""

from __future__ import annotations

import math
from dataclasses import dataclass

from remoteobj._envs.dialects import Dialect
from remoteobj._system.root_seeds import Seeds


@dataclass(frozen=True)
class EnvConfig:
    """Most of these are arguments of `AsyncBatch`, which describes them."""

    auto_reset: str | None  # "next_step", "same_step", or `None` to replay an ending.
    replay_rewards: bool
    dialect: type[Dialect] | None  # With `None`, each env's is detected.
    seeds_globals: bool = False  # Whether an env's seed also seeds the global streams that it uses.
    isolates_rng: bool = False
    # Isolated streams begin from these seeds. With `None`, they begin from the worker's streams.
    stream_roots: Seeds | None = None
    truncates_on_error: bool = False
    reports_broken_envs: bool = False  # Whether an env that keeps failing gets a new worker.
    soft_timeout: float = math.inf
    recycle_after: int | None = None
    in_caller: bool = False  # Whether this shard is in the caller's own process.
    returns_references: bool = False  # Whether generic commands return the envs' own objects.
