"""The board: memory in which every worker writes its envs' observations, already stacked.

Its layout is learnt from a real observation. Whatever is no array, and any observation that does
not fit the layout, travels in the row instead.

Each env has several slots. A command never writes the slot that holds an env's latest result, so
that result survives a worker that is killed in the middle of a write.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from remoteobj._data.collate import DICTS, stack
from remoteobj._data.spaces import can_vary, part
from remoteobj._wire.copies import thaw
from remoteobj._wire.shm import Memory

SLOTS = 4  # Stepping in unison touches two; untouched pages cost nothing.
_NOTHING: Iterator[Any] = iter(())


@dataclass(frozen=True)
class _Array:
    shape: tuple[int, ...]
    dtype: Any
    index: int


def learn_layout(obs: Any, space: Any) -> Any:
    """`obs` with an `_Array` for each array and `None` for all else; `None` if it has no array."""
    arrays: list[_Array] = []

    def learn(value: Any, space: Any) -> Any:
        kind = type(value)
        if can_vary(space):
            return None
        if kind is np.ndarray and value.nbytes and not value.dtype.hasobject:
            arrays.append(_Array(value.shape, value.dtype, len(arrays)))
            return arrays[-1]
        if kind in DICTS:
            return kind((key, learn(item, part(space, key))) for key, item in value.items())
        if kind is tuple and value:
            return tuple(learn(item, part(space, i)) for i, item in enumerate(value))
        return None

    layout = learn(obs, space)
    return layout if arrays else None


def _arrays_in(node: Any) -> Iterator[_Array]:
    if type(node) is _Array:
        yield node
    elif node is not None:
        for child in node if type(node) is tuple else node.values():
            yield from _arrays_in(child)


def _usual(dtype: Any) -> Any:
    """The very object that new arrays have as their dtype, in place of an unpickled copy of it."""
    is_plain = dtype.kind in "biufc" and dtype.isnative and not dtype.metadata
    return np.dtype(dtype.char) if is_plain else dtype


class ObsBuffer:
    def __init__(self, memory: Memory, layout: Any, envs: int) -> None:
        self.layout, self.is_one_array = layout, type(layout) is _Array
        self._ids = tuple(range(envs))
        places, size = [], 0
        for array in _arrays_in(layout):
            shape = SLOTS, envs, *array.shape
            places.append((shape, _usual(array.dtype), size))
            size += math.prod(shape) * array.dtype.itemsize
            size += -size % 64
        buffer = memory.map(0, size)
        self.arrays = [np.ndarray(shape, dtype, buffer, offset) for shape, dtype, offset in places]

    def cells(self, env: int) -> list[Any]:
        """For a board of one array, the env's place in each slot."""
        return [self.arrays[0][slot, env, ...] for slot in range(SLOTS)]

    def write(self, slot: int, env: int, obs: Any, rest: list[Any], node: Any) -> bool:
        """Store the arrays of `obs` and add its other parts to `rest`; return whether it fits."""
        kind = type(node)
        if kind is _Array:
            if type(obs) is not np.ndarray or obs.shape != node.shape or obs.dtype != node.dtype:
                return False
            self.arrays[node.index][slot, env] = obs
            return True
        if node is None:
            rest.append(obs)
            return True
        if type(obs) is not kind or len(obs) != len(node):
            return False
        if kind is not tuple:
            if list(obs) != list(node):
                return False
            obs, node = obs.values(), node.values()
        return all(self.write(slot, env, o, rest, n) for o, n in zip(obs, node, strict=True))

    def read_one(self, slot: int, env: int, rest: Any) -> Any:
        """One env's observation, as a copy."""
        others = iter(thaw(rest) or ())
        return self._join(self.layout, (slot, env, ...), True, lambda _: next(others), None)

    def read_block(self, slot: int, envs: tuple[int, ...], copy: bool) -> Any:
        """For a board of one array, the observations of `envs`, all in one slot."""
        first = envs[0]
        end = first + len(envs)
        if envs != self._ids[first:end]:
            return self.arrays[0][slot, list(envs)]
        block = self.arrays[0][slot, first:end]
        return block.copy() if copy else block

    def read_stacked(
        self,
        slots: Sequence[int],
        envs: Sequence[int],
        rests: Sequence[Any],
        space: Any,
        copy: bool,
    ) -> Any:
        """What `stack` would make of these envs' observations, in one copy or none."""
        index: Any
        first, count = envs[0], len(envs)
        if slots.count(slots[0]) == count and envs == self._ids[first : first + count]:
            index = slots[0], slice(first, first + count)
        else:
            index, copy = (list(slots), list(envs)), False  # This kind of indexing copies.
        columns = zip(*map(thaw, rests), strict=True) if rests[0] else _NOTHING
        return self._join(self.layout, index, copy, lambda own: stack(next(columns), own), space)

    def _join(
        self, node: Any, index: Any, copy: bool, other: Callable[[Any], Any], space: Any
    ) -> Any:
        """Fill the layout with the arrays at `index`, and `other(space)` for each other part."""
        if type(node) is _Array:
            array = self.arrays[node.index][index]
            return array.copy() if copy else array
        if node is None:
            return other(space)
        items = enumerate(node) if type(node) is tuple else node.items()
        joined = [(k, self._join(child, index, copy, other, part(space, k))) for k, child in items]
        return tuple(value for _, value in joined) if type(node) is tuple else type(node)(joined)
