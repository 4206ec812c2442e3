"""Collating observations: making the `obs` of a result from those of its envs.

Each env's observation is in a slot of a buffer, or is carried beside the rows, or is split between
the two (see `buffers.py`). The ways to read them all give the same result. From the fastest:

1. Each observation is one array or number, and they form a *block*: they belong to consecutive
   envs, and are in the same slot. One copy reads them all. This is `read_block`.
2. They are all in the same buffer. Each array of the layout is then read for all envs at once.
3. Otherwise each env's observation is read alone, and they are stacked afterwards.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from remoteobj._batch.agents import AgentMask, Agents
from remoteobj._batch.buffers import ObsBuffers
from remoteobj._batch.env_warnings import EnvWarnings
from remoteobj._step.collate import DICTS, OnMixed, read_only, stack
from remoteobj._step.frozen import thaw
from remoteobj._step.layout import Leaf
from remoteobj._step.obs_buffer import NO_SLOT, SLOTS, ObsBuffer
from remoteobj._step.rows import SLOT_COLUMN, Rows


class Collator:
    """Reads the observations of one batch, in the form that the batch's options ask for.

    Args:
        ids: The ids of the whole batch.
        buffers: Where the observations are that the rows do not carry.
        warnings: For observations that cannot be stacked because their dtypes differ.
        stack: The batch's option of that name.
        copy: The batch's option of that name.
        stacks_nested: Whether observations that are dicts or tuples are stacked too. A drop-in
            wants those as a tuple by env, to batch them as its own library does.
    """

    def __init__(
        self,
        ids: list[int],
        buffers: ObsBuffers,
        warnings: EnvWarnings,
        *,
        stack: bool,
        copy: bool,
        stacks_nested: bool,
    ) -> None:
        self.agents = Agents({})
        self._ids = ids
        self._buffers = buffers
        self._warnings = warnings
        self._stack = stack
        self._copy = copy
        self._stacks_nested = stacks_nested
        # For each slot, a read-only array of all envs' observations. `read_block` needs these.
        self._slot_arrays: dict[int, Any] = {}
        self._export_block: Callable[[Any], Any]
        if not stack:
            self._export_block = _copy_each
        elif copy:
            self._export_block = np.ndarray.copy
        else:
            self._export_block = np.ndarray.view

    def enable_blocks(self, buffer: ObsBuffer) -> None:
        """Let `read_block` read from `buffer`, if that gives the same result as `collate`."""
        if self._can_export_blocks(buffer):
            self._slot_arrays = {slot: read_only(buffer.whole(slot)) for slot in buffer.slots}
        else:
            self._slot_arrays = {}

    def disable_blocks(self) -> None:
        self._slot_arrays = {}

    def _can_export_blocks(self, buffer: ObsBuffer) -> bool:
        layout = buffer.layout
        if type(layout) is not Leaf:
            return False
        if layout.shape:
            return self._stack or self._copy
        # Numbers are never returned as views, and keep their own types if they are not stacked.
        return self._stack and self._copy

    def read_block(self, ids: list[int], slots: bytes) -> Any:
        """The observations of the envs `ids` if they form a block, or else `None`."""
        # Hot path: most steps get their observations here.
        if not slots:
            return None
        array = self._slot_arrays.get(slots[0])
        if array is None or slots.count(slots[0]) < len(ids):
            return None
        if ids is not self._ids:
            block = slice(ids[0], ids[0] + len(ids))
            if ids != self._ids[block]:
                return None
            array = array[block]
        return self._export_block(array)

    def collate(self, rows: Rows, space: Any, by_agent: bool) -> tuple[Any, AgentMask | None]:
        """Return a result's `obs` and its `agent_mask`, wherever the observations are."""
        # Hot path: each step comes here if its observations are dicts, tuples or text.
        ids = rows.ids
        slots = rows.data[SLOT_COLUMN]
        should_stack = self._stack and bool(ids)
        on_mixed = partial(self._warnings.mixed_dtypes, ids) if self._stacks_nested else None
        mask = None

        buffer = self._buffers.of_slot(slots[0]) if ids else None
        if buffer and min(slots) in buffer.slots and max(slots) in buffer.slots:
            can_stack = not by_agent and (self._stacks_nested or type(buffer.layout) is Leaf)
            obs = self._read_buffer(buffer, rows, should_stack and can_stack, space, on_mixed)
            should_stack = should_stack and not can_stack  # It is done, if it could be.
        elif slots.count(NO_SLOT) == len(ids):
            obs = tuple(thaw(list(map(rows.obs.get, ids))))
        else:
            env_slots = zip(ids, slots, strict=True)
            obs = tuple([self.read_one(rows, env, slot) for env, slot in env_slots])

        if by_agent:
            mask = self.agents.mask(obs)
        if should_stack and (self._stacks_nested or type(obs[0]) not in (tuple, *DICTS)):
            if mask is None:
                obs = stack(obs, space, on_mixed)
            else:
                obs = self.agents.stack(obs, mask, on_mixed)
        if not self._copy:
            obs = read_only(obs)
        return obs, mask

    def read_one(self, rows: Rows, env: int, slot: int) -> Any:
        """A copy of one env's observation."""
        carried = thaw(rows.obs.get(env))
        buffer = self._buffers.of_slot(slot)
        if buffer is None:
            return carried
        return buffer.read_one(slot, env, carried)

    def _read_buffer(
        self, buffer: ObsBuffer, rows: Rows, stacked: bool, space: Any, on_mixed: OnMixed | None
    ) -> Any:
        """Read observations that are all in `buffer`: either `stacked`, or as a tuple by env."""
        ids = rows.ids
        slots = rows.data[SLOT_COLUMN]
        block = slice(ids[0], ids[0] + len(ids))
        index: Any
        if slots.count(slots[0]) == len(ids) and ids == self._ids[block]:
            index = slots[0] % SLOTS, block
            must_copy = self._copy
        else:
            index = [slot % SLOTS for slot in slots], ids
            must_copy = False  # NumPy copies anyway when it is indexed by lists.

        # For each piece of the layout that a slot cannot store, such as text, every env's value.
        carried: Iterator[Any] = iter(())
        if rows.obs:
            carried = zip(*thaw(list(map(rows.obs.get, ids))), strict=True)

        if stacked:
            return buffer.read(index, must_copy, carried, partial(stack, on_mixed=on_mixed), space)
        return tuple(buffer.read_each(index, carried))


def _copy_each(block: Any) -> tuple[Any, ...]:
    # Hot path: `islice` stops before the end, where an array would raise a slow IndexError.
    return tuple(map(np.ndarray.copy, islice(block, len(block))))
