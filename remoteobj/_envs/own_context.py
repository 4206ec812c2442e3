"""Finds the context of a worker's one env, for code that must run as that env's own does."""

from __future__ import annotations

from contextvars import Context

from remoteobj._envs.shard import EnvShard


def context_of_env(shard: EnvShard) -> Context | None:
    """`None` if it has only the host's."""
    (runner,) = shard._all
    return runner._context
