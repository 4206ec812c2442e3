"""Memory in which every worker writes its envs' observations, already stacked.

Its layout is learnt from a real observation: that observation's dicts and tuples, with an
`ArraySpec` for each array and `None` for each other part. The other parts, and any observation that
does not fit, travel in the message instead.

Each env has several slots. A step never writes the slot that holds an env's latest result, so that
result survives a worker that is killed in the middle of a write.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from remoteobj._step.collate import DICTS
from remoteobj._step.spaces import can_vary, part
from remoteobj._wire.shm import OFFSET_UNIT, Memory

SLOTS = 4  # Stepping in unison touches two; untouched pages cost nothing.
NO_SLOT = 255


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: Any


class Cells(NamedTuple):
    """For observations that are one array: each env's place in one slot, and what fits there."""

    shape: tuple[int, ...] | None
    dtype: Any
    by_env: dict[int, Any]


NO_CELLS = Cells(None, None, {})


def learn_layout(obs: Any, space: Any) -> Any:
    """`None` if the observation has no array."""
    specs = []

    def learn(value: Any, space: Any) -> Any:
        if can_vary(space) or type(value) is not np.ndarray:
            return None
        if value.nbytes and not value.dtype.hasobject:
            specs.append(ArraySpec(value.shape, value.dtype))
            return specs[-1]
        return None

    layout = _map_leaves(learn, obs, space)
    return layout if specs else None


def _map_leaves(function: Callable[[Any, Any], Any], tree: Any, space: Any = None) -> Any:
    """`tree`, with `function(leaf, its space)` in place of each leaf."""
    kind = type(tree)
    if (kind not in DICTS and (kind is not tuple or not tree)) or can_vary(space):
        return function(tree, space)
    items = enumerate(tree) if kind is tuple else tree.items()
    mapped = {key: _map_leaves(function, item, part(space, key)) for key, item in items}
    return tuple(mapped.values()) if kind is tuple else kind(mapped)


class ObsBuffer:
    """Slots for one layout. Sent to a worker, it arrives as a view of the same memory."""

    def __init__(self, memory: Memory, layout: Any, envs: int, offset: int, slots: range) -> None:
        self._arguments = memory, layout, envs, offset, slots
        self.layout, self.slots, self.end = layout, slots, offset

        def allocate(spec: ArraySpec | None, _: Any) -> Any:
            if spec is None:
                return None
            shape = SLOTS, envs, *spec.shape
            places.append((shape, spec.dtype, self.end - offset))
            self.end += -(-math.prod(shape) * spec.dtype.itemsize // 64) * 64
            return len(places) - 1

        places: list[tuple[tuple[int, ...], Any, int]] = []
        indices = _map_leaves(allocate, layout)
        self.end += -self.end % OFFSET_UNIT
        data = memory.map(offset, self.end - offset)
        arrays = [np.ndarray(shape, _usual(dtype), data, start) for shape, dtype, start in places]
        # The layout again, with an array indexed by slot and env in place of each spec.
        self.arrays = _map_leaves(lambda i, _: None if i is None else arrays[i], indices)
        self.is_one_array = type(layout) is ArraySpec

    def __reduce__(self) -> tuple[Any, ...]:
        return ObsBuffer, self._arguments

    def cells(self, envs: Collection[int]) -> dict[int, Cells]:
        """By slot. Assigning to these views is the fastest way to store a small array."""
        if not self.is_one_array:
            return {}
        return {
            slot: Cells(self.layout.shape, rows.dtype, {env: rows[env, ...] for env in envs})
            for slot, rows in zip(self.slots, self.arrays, strict=True)
        }

    def write(self, slot: int, env: int, obs: Any) -> list[Any] | None:
        """Store the arrays of `obs` and return its other parts, or `None` if it does not fit."""
        others: list[Any] = []
        return others if _write(self.arrays, (slot % SLOTS, env), obs, others) else None

    def read(self, index: Any, copy: bool, other: Callable[[Any], Any], space: Any = None) -> Any:
        """The layout, with each array at `index`, and `other(its space)` for each other part."""

        def read_leaf(array: Any, space: Any) -> Any:
            if array is None:
                return other(space)
            return array[index].copy() if copy else array[index]

        return _map_leaves(read_leaf, self.arrays, space)

    def read_one(self, slot: int, env: int, other_parts: list[Any] | None) -> Any:
        """A copy of one env's observation."""
        others = iter(other_parts or ())
        return self.read((slot % SLOTS, env, ...), True, lambda _: next(others))


def _write(node: Any, index: tuple[int, int], obs: Any, others: list[Any]) -> bool:
    kind = type(node)
    if node is None:
        others.append(obs)
        return True
    if type(obs) is not kind:
        return False
    if kind is np.ndarray:
        fits: bool = obs.shape == node.shape[2:] and obs.dtype == node.dtype
        if fits:
            node[index] = obs
        return fits
    if kind is not tuple:
        if list(obs) != list(node):
            return False
        obs, node = obs.values(), node.values()
    if len(obs) != len(node):
        return False
    for item, child in zip(obs, node, strict=True):  # noqa: SIM110  # A generator is slower.
        if not _write(child, index, item, others):
            return False
    return True


def _usual(dtype: Any) -> Any:
    """The very object that new arrays have as their dtype, in place of an unpickled copy of it."""
    is_plain = dtype.kind in "biufc" and dtype.isnative and not dtype.metadata
    return np.dtype(dtype.char) if is_plain else dtype
