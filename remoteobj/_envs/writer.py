"""Builds the `Results` of one command, row by row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from remoteobj._data.messages import Extras, Results, results_from
from remoteobj._data.obs_buffer import NO_SLOT, SLOTS, ObsBuffer
from remoteobj._wire.copies import Frozen, freeze, freeze_numbers

_NDARRAY = np.ndarray
_PYTHON_NUMBERS = frozenset([float, int])


def as_dict(info: Any) -> dict[Any, Any]:
    if info is None or isinstance(info, Mapping):
        return dict(info or {})
    return {"agents": info}  # Old multi-agent envs give a list of infos, one for each agent.


class ResultsWriter:
    """Copies each row at once, because the next env may reuse the same array or dict."""

    def __init__(self, local: bool, buffer: ObsBuffer | None = None, slot: int = NO_SLOT) -> None:
        self.needs_report = False  # The caller must hear of more than the rows.
        self._local, self._slot = local, slot
        self._buffer = buffer = buffer if buffer and slot in buffer.slots else None
        self._shape = self._dtype = None  # Of observations that are one array in the buffer.
        if buffer and buffer.is_one_array:
            self._rows = buffer.arrays[slot % SLOTS]
            self._shape, self._dtype = buffer.layout.shape, self._rows.dtype
        self._ids: list[int] = []
        self._slots, self._flags = bytearray(), bytearray()
        self._rewards: list[Any] = []
        self._obs: dict[int, Frozen] = {}
        self._infos: dict[int, Frozen] = {}
        self._extras: dict[int, Extras] = {}

    def add(
        self, env: int, obs: Any, reward: Any, flags: int, info: Any, extras: Extras | None = None
    ) -> None:
        """`reward` is a number, or else already frozen. If this raises, the env has no row."""
        slot = self._slot
        if type(obs) is _NDARRAY and obs.shape == self._shape and obs.dtype is self._dtype:
            self._rows[env] = obs
        elif self._buffer and (others := self._buffer.write(slot, env, obs)) is not None:
            if others:
                self._obs[env] = freeze(others, self._local)
        else:
            self._obs[env], slot = freeze(obs, self._local), NO_SLOT
        if type(info) is not dict:
            info = as_dict(info)
        if info:
            self._infos[env] = freeze(info, self._local)
        if extras:
            self._extras[env] = extras
        self._ids.append(env)
        self._slots.append(slot)
        self._flags.append(flags)
        self._rewards.append(reward)

    def finish(self) -> Results:
        if not _PYTHON_NUMBERS.issuperset(map(type, self._rewards)):
            freeze_numbers(self._rewards)
        return results_from(
            (
                self._ids,
                self._slots,
                self._flags,
                self._rewards,
                self._obs,
                self._infos,
                self._extras,
            )
        )
