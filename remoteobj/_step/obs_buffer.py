"""Memory in which every worker writes its envs' observations, already stacked.

Its layout is learnt from a real observation. Parts that are neither arrays nor numbers, and any
observation that does not fit, are carried beside the rows instead.

Each env has several slots. A step never writes the slot that holds an env's latest result, so that
result survives a worker that is killed in the middle of a write.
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
    strides_of,
    usual_dtype,
)
from remoteobj._step.spaces import can_vary, part
from remoteobj._wire.shm import OFFSET_UNIT, Memory

SLOTS = 4  # Stepping in unison touches two; untouched pages cost nothing.
NO_SLOT = 255
_ALIGNMENT = 16

Stack = Callable[[Any, Any], Any]  # Of a part of each env's observation, and that part's space.


class Slot(NamedTuple):
    """Where one step writes. Env i's observation begins at `i * width` in `memory`."""

    number: int = NO_SLOT
    layout: Layout = None
    width: int = 0
    memory: memoryview = memoryview(bytearray())


NOWHERE = Slot()


def learn_layout(obs: Any, space: Any) -> tuple[Layout, int]:
    """A layout, and the bytes that it takes: none if the observation has no array or number."""
    end = 0

    def learn(value: Any, space: Any) -> Layout:
        nonlocal end
        kind = type(value)
        if can_vary(space):
            return None
        if (kind is tuple or kind in DICTS) and value:
            keys = tuple(range(len(value)) if kind is tuple else value)
            return Branch(kind, keys, tuple(learn(value[key], part(space, key)) for key in keys))
        if kind in NUMBER_CODES:
            value = np.zeros((), NUMBER_CODES[kind])
        elif kind is not np.ndarray or value.dtype.hasobject or value.dtype.metadata:
            return None
        if not value.nbytes:
            return None
        start = end + -end % _ALIGNMENT
        end = start + value.nbytes
        return Leaf(kind, value.dtype, value.shape, start, value.nbytes)

    layout = learn(obs, space)
    return layout, end if type(layout) is Leaf else end + -end % _ALIGNMENT


class ObsBuffer:
    """Slots for one layout. Sent to a worker, it arrives as a view of the same memory."""

    def __init__(
        self, memory: Memory, layout: Layout, width: int, envs: int, offset: int, first_slot: int
    ) -> None:
        self._arguments = memory, layout, width, envs, offset, first_slot
        self.layout = layout = _with_usual_dtypes(layout)
        size = envs * width
        self.end = offset + SLOTS * size + -SLOTS * size % OFFSET_UNIT
        data = memoryview(memory.map(offset, self.end - offset))
        self.slots = {
            first_slot + index: Slot(first_slot + index, layout, width, data[index * size :][:size])
            for index in range(SLOTS)
        }
        self._columns: dict[int, Any] = {}  # By a leaf's start, its values by slot and env.
        for leaf in leaves_of(layout):
            strides = size, width, *strides_of(leaf)
            shape = SLOTS, envs, *leaf.shape
            self._columns[leaf.start] = np.ndarray(shape, leaf.dtype, data, leaf.start, strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_if_room, self._arguments

    def whole(self, slot: int) -> Any:
        """For a layout that is one `Leaf`: a view of all envs' observations."""
        return self._columns[0][slot % SLOTS]

    def read(self, index: Any, copy: bool, others: Iterator[Any], stack: Stack, space: Any) -> Any:
        """The stacked observations at `index`. `others` has each other part, for all the envs."""
        return self._read(self.layout, index, copy, others, stack, space)

    def _read(
        self, layout: Layout, index: Any, copy: bool, others: Any, stack: Stack, space: Any
    ) -> Any:
        if layout is None:
            return stack(next(others), space)
        if isinstance(layout, Leaf):
            column = self._columns[layout.start][index]
            return column.copy() if copy or layout.kind is not np.ndarray else column
        values = {
            key: self._read(each, index, copy, others, stack, part(space, key))
            for key, each in zip(layout.keys, layout.parts)
        }
        return tuple(values.values()) if layout.kind is tuple else layout.kind(values)

    def read_each(self, index: Any, others: Iterator[Any]) -> list[Any]:
        """Like `read`, but a copy of each observation as its env returned it."""
        return list(self._read_each(self.layout, index, others))

    def _read_each(self, layout: Layout, index: Any, others: Iterator[Any]) -> Any:
        if layout is None:
            return next(others)
        if isinstance(layout, Branch):
            rows = zip(*[self._read_each(each, index, others) for each in layout.parts])
            if layout.kind is tuple:
                return rows
            return [layout.kind(zip(layout.keys, row)) for row in rows]
        column = self._columns[layout.start][index]
        if layout.kind is not np.ndarray:
            return column if issubclass(layout.kind, np.generic) else column.tolist()
        return [column[row, ...].copy() for row in range(len(column))]

    def read_one(self, slot: int, env: int, other_parts: list[Any] | None) -> Any:
        others = ([each] for each in other_parts or ())
        return self.read_each((slot % SLOTS, slice(env, env + 1)), others)[0]


def _map_if_room(*arguments: Any) -> ObsBuffer | None:
    """A worker that has no room for the buffer keeps its observations in its messages."""
    try:
        return ObsBuffer(*arguments)
    except (OSError, MemoryError):
        return None


def _with_usual_dtypes(layout: Layout) -> Layout:
    if isinstance(layout, Branch):
        return layout._replace(parts=tuple(map(_with_usual_dtypes, layout.parts)))
    return layout and layout._replace(dtype=usual_dtype(layout.dtype))
