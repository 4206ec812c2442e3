"""The hot path of a step. This defines what `loop_c.c` does, and runs wherever that is not built.

Processes that share a table may differ in which of the two they run.
"""

from __future__ import annotations

import os
import select
import struct
import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from remoteobj._step.frozen import Frozen, freeze_info
from remoteobj._step.layout import Leaf
from remoteobj._step.obs_buffer import NO_SLOT, Slot
from remoteobj._step.records import Form
from remoteobj._step.rows import (
    COUNTED,
    DONE,
    FLAGS_AT,
    IS_TOTAL_AT,
    LENGTH_AT,
    REPLAYED,
    REWARD_AT,
    REWARD_TYPES,
    ROW,
    SECONDS_AT,
    SLOT_AT,
    STEPS_AT,
    TERMINATED,
    TOTAL_AT,
    TRUNCATED,
    TYPE_AT,
    WAS_RESET,
    having,
    rewards_in,
    was_stepped,
)

_NDARRAY, _NUMPY_FALSE = np.ndarray, np.False_
_REWARD_TYPES = {kind: index for index, kind in enumerate(REWARD_TYPES)}
_EXACT = 2.0**53  # A float holds every integer that is smaller.
_SMALL_BYTES = 2048  # For these, two copies are faster than making a view.
_pack_row, _unpack_row = ROW.pack_into, ROW.unpack


class Runner(Protocol):
    """One env, as the loop sees it."""

    id: int
    plain_env: Any  # The env, if nothing but its own `step` is to be called now; or else `None`.
    streams: Any  # Its global random ones.
    row: memoryview  # Its latest, which each result overwrites.
    floats: memoryview[float]  # Two more views of that.
    integers: memoryview
    info_form: Form | None  # What its next info is likely to fit, which C tries first.

    def step(self, out: Any, action: Any) -> Any: ...
    def record(self, out: Any, result: Any) -> Any: ...


class Writer(Protocol):
    """The results of one command, by env."""

    is_local: bool
    slot: Slot
    runner: Any  # The one that is running.
    switchboard: Any  # It loads a runner's `streams`, unless it is `None`.
    infos: dict[int, Frozen]
    waiting: dict[int, Any]  # Coroutines that will add the row.

    def carry_obs(self, runner: Any, value: Any) -> None: ...

    def freeze_info(self, runner: Any, info: dict[Any, Any]) -> Frozen:
        """For C: also set the runner's `info_form`."""


def step_rows(out: Writer, steps: Iterator[tuple[Runner, Any]]) -> None:
    """Step each env with its action, and leave to its runner only what is unusual.

    An error is `out.runner`'s. Another call with the same iterator goes on with the next env.
    """
    slot, layout, width, memory = out.slot
    is_small_array = type(layout) is Leaf and layout.kind is _NDARRAY and width <= _SMALL_BYTES
    shape, dtype = (layout.shape, layout.dtype) if is_small_array else (None, None)  # type: ignore[union-attr]
    for runner, action in steps:
        out.runner, env = runner, runner.plain_env
        if out.switchboard is not None:
            _load_for_step(out.switchboard, runner.streams)
        if env is None:
            rest = runner.step(out, action)
        else:
            start = perf_counter()
            result = env.step(action)
            floats, row = runner.floats, runner.row
            floats[SECONDS_AT] += perf_counter() - start
            if type(result) is tuple and len(result) == 5:
                obs, reward, terminated, truncated, info = result
                if (
                    (terminated is False or terminated is _NUMPY_FALSE)
                    and (truncated is False or truncated is _NUMPY_FALSE)
                    and type(info) is dict
                ):
                    if (
                        type(obs) is _NDARRAY
                        and obs.dtype is dtype
                        and obs.shape == shape
                        and type(reward) is float
                        and not (info or row[FLAGS_AT] or row[TYPE_AT] or row[IS_TOTAL_AT])
                    ):  # What `add_row` would do, at half the cost.
                        place, integers = runner.id * width, runner.integers
                        memory[place : place + width] = obs.tobytes()
                        row[SLOT_AT], floats[REWARD_AT] = slot, reward
                        floats[TOTAL_AT] += reward
                        integers[LENGTH_AT] += 1
                        integers[STEPS_AT] += 1
                        continue
                    if add_row(out, runner, obs, reward, 0, info):
                        continue
            rest = runner.record(out, result)
        if rest is not None:
            out.waiting[runner.id] = rest


def add_row(
    out: Writer, runner: Runner, obs: Any, reward: Any, flags: int, info: dict[Any, Any]
) -> bool:
    """Copy and count one result. Do nothing, and say so, if a float cannot stand for the reward."""
    reward_type = 0
    if type(reward) is not float:
        reward_type = _REWARD_TYPES.get(type(reward), 0)
        if not reward_type or (type(reward) is int and reward.bit_length() > 53):
            return False
        if not -_EXACT < (reward := float(reward)) < _EXACT:
            return False
    frozen_info = freeze_info(info, out.is_local) if info else None
    env, (slot, layout, width, memory) = runner.id, out.slot
    others: list[Any] = []
    if layout is None or not _store(layout, obs, memory, env * width, others):
        slot = NO_SLOT
        out.carry_obs(runner, obs)
    elif others:
        out.carry_obs(runner, others)
    if frozen_info is not None:
        out.infos[env] = frozen_info

    before, _, _, is_total, _, _, total, length, steps, episodes, seconds = _unpack_row(runner.row)
    if not flags or was_stepped(flags):
        if before & DONE:
            total, length = 0.0, 0
        total = reward if is_total else total + reward
        length += 1
        steps += 1
        ends_episode = flags & DONE
    elif flags == WAS_RESET:
        total, length, ends_episode = 0.0, 0, False
    else:  # Replayed, or cut short.
        ends_episode = length and not (flags & REPLAYED or before & DONE)
    if ends_episode:
        flags, episodes = flags | COUNTED, episodes + 1
    _pack_row(
        runner.row, 0,
        flags, slot, reward_type, is_total, env, reward, total, length, steps, episodes, seconds,
    )  # fmt: skip
    return True


def _store(layout: Any, value: Any, memory: memoryview, base: int, others: list[Any]) -> bool:
    """Write `value` at `base`, add the parts with no place to `others`, and say whether it fits."""
    if layout is None:
        others.append(value)
        return True
    if type(value) is not layout[0]:
        return False
    if len(layout) == 3:
        kind, keys, parts = layout
        if len(value) != len(keys) or (kind is not tuple and not _has_keys(value, keys)):
            return False
        for key, part in zip(keys, parts):  # noqa: SIM110  # A generator is slower.
            if not _store(part, value[key], memory, base, others):
                return False
        return True
    kind, dtype, shape, start, size = layout
    start += base
    if kind is not _NDARRAY:
        if kind is int and not -(2**63) <= value < 2**63:
            return False
        struct.pack_into(dtype.char, memory, start, value)
    elif value.shape != shape or not (value.dtype is dtype or _is_like(value.dtype, dtype)):
        return False
    elif size <= _SMALL_BYTES:
        memory[start : start + size] = value.tobytes()
    else:
        _NDARRAY(shape, dtype, memory, start)[...] = value
    return True


def _has_keys(value: Any, keys: tuple[Any, ...]) -> bool:
    """Equal keys may differ in type, as a StrEnum and its text do."""
    return tuple(value) == keys and [*map(type, value)] == [*map(type, keys)]


def _is_like(found: Any, wanted: Any) -> bool:
    return bool(found == wanted) and found.metadata is None


def _load_for_step(board: Any, new: Any) -> None:
    if new.steps_with_torch or board.with_torch is not board.own:
        board.load_for_step(new)
    else:
        load_streams(board, new)


def load_streams(board: Any, new: Any) -> None:
    """Save the global random streams to `board.loaded`, and put `new` in their place.

    `board.views` are the memory of the streams, and `saved` is a copy of them all, end to end. See
    `_envs/global_rng.py`.
    """
    python, numpy, gaussian = board.views
    numpy_at = len(python)
    gaussian_at = numpy_at + len(numpy)
    # NumPy fills a large array without the GIL, but under this lock. No function is called inside,
    # so neither Ctrl-C nor another thread can come between the lines.
    with board.lock:
        old = board.loaded
        old.saved[:numpy_at] = python
        old.saved[numpy_at:gaussian_at] = numpy
        old.saved[gaussian_at:] = gaussian
        old.python_attributes = board.python_stream.__dict__
        python[:] = new.saved[:numpy_at]
        numpy[:] = new.saved[numpy_at:gaussian_at]
        gaussian[:] = new.saved[gaussian_at:]
        board.python_stream.__dict__ = new.python_attributes
        board.loaded = new


def columns(data: bytes) -> tuple[Any, Any, Any]:
    """New arrays of the packed rows' rewards, `terminated` and `truncated`."""
    return rewards_in(data).copy(), having(TERMINATED, data), having(TRUNCATED, data)


def publish(marks: memoryview, index: int, value: int) -> bool:
    """Set a mark, after all earlier writes. Return whether all the marks now have that value.

    Of processes that publish at the same time, at least one sees the others' marks.
    """
    _fence()
    marks[index] = value
    _fence()
    return marks.tobytes().count(value) == len(marks)


def spin(marks: memoryview, value: int, fd: int, seconds: float) -> bool:
    """Wait until all `marks` have `value`, but no longer than `seconds` or until `fd` is readable.

    Return whether they have it: then all that was written before they were published can be read.
    """
    wanted, deadline, watched = bytes((value,)) * len(marks), 0.0, None
    while marks.tobytes() != wanted:
        if not seconds:
            return False
        if watched is None:
            deadline, watched = perf_counter() + seconds, select.poll()
            if fd >= 0:
                watched.register(fd, select.POLLIN)
        if perf_counter() > deadline or (fd >= 0 and watched.poll(0)):
            return False
        os.sched_yield()
    _fence()
    return True


def _fence() -> None:
    """POSIX has a lock's operations order memory, and Python has no other way to ask for that."""
    with (lock := threading.Lock()):
        pass
    lock.acquire()
