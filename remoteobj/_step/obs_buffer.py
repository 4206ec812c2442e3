"""Shared memory in which every worker writes its envs' observations, already stacked.

The buffer's layout is learnt from a real observation, because spaces may be missing or wrong.
Values in an observation that are neither arrays nor numbers, such as text, are carried beside the
rows instead. So is any observation that does not fit the layout.

The buffer has several *slots*, each with room for one observation of every env. A step never writes
the slot that has an env's latest result, so that result survives a worker that is killed in the
middle of a write.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from remoteobj._step.collate import DICTS
from remoteobj._step.layout import (
    NUMBER_CODES,
    Branch,
    Layout,
    Leaf,
    leaves_of,
    round_up,
    strides_of,
    with_usual_dtypes,
)
from remoteobj._step.spaces import can_vary, subspace
from remoteobj._wire.shm import OFFSET_UNIT, Memory

SLOTS = 4  # Steps of the whole batch use two. Pages that are never touched cost nothing.
NO_SLOT = 255
_ALIGNMENT = 16

# Stacks one carried value of each env, given the space of those values.
Stack = Callable[[Any, Any], Any]


class Slot(NamedTuple):
    """Where one step writes. `loop_c.c` reads these fields by position."""

    number: int = NO_SLOT
    layout: Layout = None
    width: int = 0  # Env i's observation begins at `i * width` in `memory`.
    memory: memoryview = memoryview(bytearray())


NOWHERE = Slot()  # With this, every observation is carried.


def learn_layout(obs: Any, space: Any) -> tuple[Layout, int]:
    """Return a layout for `obs` and its size in bytes, which is 0 if it has no array or number."""
    end = 0

    def learn(value: Any, space: Any) -> Layout:
        nonlocal end
        kind = type(value)
        if can_vary(space):
            return None
        if (kind is tuple or kind in DICTS) and value:
            keys = tuple(range(len(value))) if kind is tuple else tuple(value)
            children = tuple(learn(value[key], subspace(space, key)) for key in keys)
            return Branch(kind, keys, children)
        if kind in NUMBER_CODES:
            value = np.zeros((), NUMBER_CODES[kind])
        elif kind is not np.ndarray or value.dtype.hasobject or value.dtype.metadata:
            return None
        if not value.nbytes:
            return None
        start = round_up(end, _ALIGNMENT)
        end = start + value.nbytes
        return Leaf(kind, value.dtype, value.shape, start, value.nbytes)

    layout = learn(obs, space)
    if type(layout) is Leaf:  # With no padding, all envs' observations are one contiguous array.
        return layout, end
    return layout, round_up(end, _ALIGNMENT)


class ObsBuffer:
    """The slots for one layout. Sent to a worker, it arrives as a view of the same memory.

    A batch may start another buffer if its observations change. So the slots are numbered from
    `first_slot`, a multiple of `SLOTS`, and a slot's number also says which buffer has it.

    In the methods that read, `index` is a NumPy index into an array of (slot within this buffer,
    env). `carried` yields, for each `None` in the layout in turn, that value of all those envs.
    """

    def __init__(
        self, memory: Memory, layout: Layout, width: int, envs: int, offset: int, first_slot: int
    ) -> None:
        self._arguments = memory, layout, width, envs, offset, first_slot
        self.layout = with_usual_dtypes(layout)
        slot_size = envs * width
        size = round_up(SLOTS * slot_size, OFFSET_UNIT)
        self.end = offset + size  # Where the next buffer may begin in `memory`.
        data = memoryview(memory.map(offset, size))

        self.slots: dict[int, Slot] = {}
        for index in range(SLOTS):
            number = first_slot + index
            slot_memory = data[index * slot_size : (index + 1) * slot_size]
            self.slots[number] = Slot(number, self.layout, width, slot_memory)

        # For each leaf, by its start, an array of its values by slot and env.
        self._columns: dict[int, Any] = {}
        for leaf in leaves_of(self.layout):
            shape = SLOTS, envs, *leaf.shape
            strides = slot_size, width, *strides_of(leaf)
            self._columns[leaf.start] = np.ndarray(shape, leaf.dtype, data, leaf.start, strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_if_room, self._arguments

    def whole(self, slot: int) -> Any:
        """For a layout that is one `Leaf`: a view of all envs' observations."""
        return self._columns[0][slot % SLOTS]

    def read(self, index: Any, copy: bool, carried: Iterator[Any], stack: Stack, space: Any) -> Any:
        """The stacked observations at `index`. Without `copy`, its arrays may be views."""
        return self._read(self.layout, index, copy, carried, stack, space)

    def _read(
        self, layout: Layout, index: Any, copy: bool, carried: Any, stack: Stack, space: Any
    ) -> Any:
        if layout is None:
            return stack(next(carried), space)
        if isinstance(layout, Leaf):
            column = self._columns[layout.start][index]
            if copy or layout.kind is not np.ndarray:
                return column.copy()
            return column
        values = {
            key: self._read(child, index, copy, carried, stack, subspace(space, key))
            for key, child in zip(layout.keys, layout.children)
        }
        if layout.kind is tuple:
            return tuple(values.values())
        return layout.kind(values)

    def read_each(self, index: Any, carried: Iterator[Any]) -> list[Any]:
        """A copy of each observation at `index`, as its env returned it."""
        return list(self._read_each(self.layout, index, carried))

    def _read_each(self, layout: Layout, index: Any, carried: Iterator[Any]) -> Any:
        """An iterable with a value for each env."""
        if layout is None:
            return next(carried)
        if isinstance(layout, Branch):
            by_key = [self._read_each(child, index, carried) for child in layout.children]
            by_env = zip(*by_key)
            if layout.kind is tuple:
                return by_env
            return [layout.kind(zip(layout.keys, values)) for values in by_env]
        column = self._columns[layout.start][index]
        if layout.kind is np.ndarray:
            return [column[row, ...].copy() for row in range(len(column))]
        if issubclass(layout.kind, np.generic):
            return column
        return column.tolist()

    def read_one(self, slot: int, env: int, carried: list[Any] | None) -> Any:
        """A copy of one env's observation. `carried` has its values that the slot lacks."""
        index = slot % SLOTS, slice(env, env + 1)
        (obs,) = self.read_each(index, ([value] for value in carried or ()))
        return obs


def _map_if_room(*arguments: Any) -> ObsBuffer | None:
    """A worker that has no room for the buffer carries its observations instead."""
    try:
        return ObsBuffer(*arguments)
    except (OSError, MemoryError):
        return None
