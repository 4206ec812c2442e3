"""Warnings about envs that work, but probably not as their author expects.

Such an env does the same thing at every step, so a batch logs each kind of warning only once.
"""

import logging
from collections import Counter
from typing import Any

import numpy as np

from remoteobj._batch.arguments import name_envs
from remoteobj._step.messages import Finding

log = logging.getLogger("remoteobj")

_FINDINGS: dict[Finding, str] = {
    "overdue": "the worker of {envs} is long overdue for recycle_after, which needs all its envs "
    "to begin an episode at once. Leave out workers= to give each env its own, or call reset() or "
    "recycle() now and then.",
}


class EnvWarnings:
    """The warnings of one batch, with a method for each kind."""

    def __init__(self) -> None:
        self._logged_kinds: set[str] = set()

    def mixed_dtypes(self, ids: list[int], dtypes: list[Any]) -> None:
        """Name the first of the envs `ids` whose dtype is not the most common one."""
        [(usual, _)] = Counter(dtypes).most_common(1)
        for env, dtype in zip(ids, dtypes, strict=True):
            if dtype != usual:
                self._log_once(
                    "dtype",
                    f"env {env} returned an observation of {dtype} where others have {usual}, so "
                    "they are left a tuple by env, not stacked. Make reset() and step() return one "
                    "dtype, with astype().",
                )
                return

    def reward_is_no_number(self, env: int, reward: str | bytes | None) -> None:
        self._log_once(
            "reward",
            f"env {env} returned the reward {reward!r}, which is not a number and counts as "
            f"{np.asarray(reward, np.float64)}. Make its step() return a float.",
        )

    def unreadable_space(self, name: str, error: Exception) -> None:
        """`name` is "observation" or "action"."""
        self._log_once(
            f"{name}_space",
            f"single_{name}_space is None, because the space could not be read: {error}",
        )

    def rebuilt_without_seed(self, env: int) -> None:
        self._log_once(
            "takes_no_seed",
            f"env {env} was built again in a new worker, and takes no seed. If its factory seeds "
            "it, it now repeats its first episodes: let its reset() take seed=.",
        )

    def found_by_shard(self, finding: Finding, ids: list[int]) -> None:
        self._log_once(finding, _FINDINGS[finding].format(envs=name_envs(ids)))

    def _log_once(self, kind: str, message: str) -> None:
        if kind not in self._logged_kinds:
            self._logged_kinds.add(kind)
            log.warning("%s", message)
