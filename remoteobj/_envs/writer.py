"""Builds the `Results` of one command, row by row."""

from collections.abc import Mapping
from typing import Any

from remoteobj._step.frozen import Frozen, freeze, freeze_info, freeze_numbers
from remoteobj._step.messages import Extras, Results, Timing, results_from
from remoteobj._step.obs_buffer import NO_SLOT, ObsBuffer

_PYTHON_NUMBERS = frozenset([float, int])


def as_dict(info: Any) -> dict[Any, Any]:
    if info is None or isinstance(info, Mapping):
        return dict(info or {})
    return {"agents": info}  # Old multi-agent envs give a list of infos, one for each agent.


class ResultsWriter:
    """Copies each row at once, because the next env may reuse the same array or dict.

    A row exists once it has its reward, which is therefore written last.
    """

    needs_report = False  # The caller must hear of more than the rows.
    defers_reset = False  # An episode that ends is not reset in this command.
    timing_weight = 0  # How many steps this one stands for, if it is timed.
    timings: dict[int, Timing] = {}  # noqa: RUF012  # Replaced before a step is timed.

    def __init__(
        self, envs: int, local: bool, buffer: ObsBuffer | None = None, slot: int = NO_SLOT
    ) -> None:
        self._local, self._buffer, self._slot = local, buffer, slot
        self._slots, self._flags = bytearray((slot,)) * envs, bytearray(envs)
        self.rewards: dict[int, Any] = {}  # A number, or else frozen.
        self.infos: dict[int, Frozen] = {}
        self.obs: dict[int, Frozen] = {}
        self._extras: dict[int, Extras] = {}

    def add(
        self, env: int, obs: Any, reward: Any, flags: int, info: Any, extras: Extras | None = None
    ) -> None:
        info = info if type(info) is dict else as_dict(info)
        frozen_info = freeze_info(info, self._local) if info else None
        self.add_obs(env, obs)
        if frozen_info:
            self.infos[env] = frozen_info
        if extras:
            self._extras[env] = extras
        self._flags[len(self.rewards)] = flags
        self.rewards[env] = reward

    def add_obs(self, env: int, obs: Any) -> None:
        others = self._buffer.write(self._slot, env, obs) if self._buffer else None
        if others is None:
            self.obs[env] = freeze(obs, self._local)
            self._slots[len(self.rewards)] = NO_SLOT
        elif others:
            self.obs[env] = freeze(others, self._local)

    def finish(self) -> Results:
        ids, rewards = [*self.rewards], [*self.rewards.values()]
        if len(ids) < len(self._slots):
            del self._slots[len(ids) :], self._flags[len(ids) :]
        if not _PYTHON_NUMBERS.issuperset(map(type, rewards)):
            freeze_numbers(rewards)
        by_row = ids, self._slots, self._flags, rewards
        return results_from((*by_row, self.obs, self.infos, self._extras, self.timings))
