"""The reward of a failed rollout, and a check that it does not teach the model to crash the env.

A failed rollout scores 0 by default. If completed rollouts can score less than that, a crash would
be better than playing on. The range of the rewards is not known in advance, so it is watched.
"""

from numbers import Real
from typing import Any


class Scores:
    """Gives failed rollouts their reward. All envs of one factory share an instance.

    If the user has not chosen `failed_reward`, scoring raises a `ValueError` once both have been
    seen, in either order: a failed rollout, and a completed rollout with a lower reward.
    """

    def __init__(self, failed_reward: float, is_default: bool) -> None:
        self.failed_reward = failed_reward
        self._is_default = is_default
        self._lowest_reward = failed_reward
        self._has_scored_failure = False

    def score_failure(self) -> float:
        """Return the reward of a failed rollout."""
        self._has_scored_failure = True
        self._check_default()
        return self.failed_reward

    def record_reward(self, reward: Any) -> None:
        """Record a reward that the env itself gave."""
        if isinstance(reward, Real):
            self._lowest_reward = min(self._lowest_reward, float(reward))
        self._check_default()

    def _check_default(self) -> None:
        favours_crash = self._has_scored_failure and self._lowest_reward < self.failed_reward
        if self._is_default and favours_crash:
            raise ValueError(
                f"a failed rollout scores {self.failed_reward:g} by default, and a completed one "
                f"has scored {self._lowest_reward:g}, so the model would learn to crash the env; "
                "pass isolated() a failed_reward that is no higher than the env's lowest reward"
            )
