"""The hot path of a step, in Python. It defines what its twin, `loop_c.c`, does.

This runs wherever the extension is not built, so a change to either twin must be made in both.
Processes that share a table may differ in which of the two they run.

Hot path: everything here runs for each env or each step, so it avoids calls and look-ups.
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
from remoteobj._step.layout import Branch, Leaf
from remoteobj._step.obs_buffer import NO_SLOT, Slot
from remoteobj._step.records import Form
from remoteobj._step.rows import (
    COUNTED,
    DONE,
    EPISODES_AT,
    FLAGS_AT,
    IS_TOTAL_AT,
    LENGTH_AT,
    REPLAYED,
    REWARD_AT,
    REWARD_TYPES,
    SECONDS_AT,
    SLOT_AT,
    STEPS_AT,
    TERMINATED,
    TOTAL_AT,
    TRUNCATED,
    TYPE_AT,
    WAS_RESET,
    flag_array,
    rewards_in,
    was_stepped,
)

_NDARRAY = np.ndarray
_NUMPY_FALSE = np.False_
_REWARD_TYPE_INDEX = {kind: index for index, kind in enumerate(REWARD_TYPES)}
_EXACT_BITS = 53  # A float holds every integer of so many bits exactly.
_EXACT_LIMIT = 2.0**_EXACT_BITS
_SMALL_BYTES = 2048  # For an array up to this size, two copies are faster than making a view.


class Runner(Protocol):
    """One env's `EnvRunner`, as the loop sees it."""

    id: int
    # The env, if its next step is nothing but a call of its own `step`. Otherwise `None`, and the
    # loop calls the runner's `step`.
    plain_env: Any
    streams: Any  # The env's own global random streams.
    row: memoryview  # The env's latest packed `Row`, which each result overwrites.
    floats: memoryview[float]  # The same memory as floats,
    integers: memoryview  # and as 64-bit integers.
    info_form: Form | None  # What the next info is likely to fit. C tries it first.

    def step(self, out: Any, action: Any) -> Any:
        """Step the env and add its row. Return `None`, or else a coroutine that will do so."""

    def record(self, out: Any, result: Any) -> Any:
        """Add the row for an unusual result of `plain_env.step`. It returns as `step` does."""


class Writer(Protocol):
    """The `RowWriter` of one command, as the loop sees it. Its fields are explained there."""

    is_local: bool
    slot: Slot
    runner: Any
    switchboard: Any
    infos: dict[int, Frozen]
    waiting: dict[int, Any]

    def carry_obs(self, runner: Any, value: Any) -> None: ...

    def freeze_info(self, runner: Any, info: dict[Any, Any]) -> Frozen: ...


def step_rows(out: Writer, steps: Iterator[tuple[Runner, Any]]) -> None:
    """Step each env with its action, and leave to its runner only what is unusual.

    If this raises, `out.runner` says which env did. Another call with the same iterator goes on
    with the next env.
    """
    slot, layout, width, memory = out.slot
    shape = dtype = None  # Those of an observation that can take the short cut below.
    if type(layout) is Leaf and layout.kind is _NDARRAY and width <= _SMALL_BYTES:
        shape = layout.shape
        dtype = layout.dtype
    for runner, action in steps:
        out.runner = runner
        if out.switchboard is not None:
            _load_for_step(out.switchboard, runner.streams)
        env = runner.plain_env
        if env is None:
            coroutine = runner.step(out, action)
        else:
            start = perf_counter()
            result = env.step(action)
            floats = runner.floats
            floats[SECONDS_AT] += perf_counter() - start
            if type(result) is tuple and len(result) == 5:
                obs, reward, terminated, truncated, info = result
                if (
                    (terminated is False or terminated is _NUMPY_FALSE)
                    and (truncated is False or truncated is _NUMPY_FALSE)
                    and type(info) is dict
                ):
                    row = runner.row
                    if (
                        type(obs) is _NDARRAY
                        and obs.dtype is dtype
                        and obs.shape == shape
                        and type(reward) is float
                        and not (info or row[FLAGS_AT] or row[TYPE_AT] or row[IS_TOTAL_AT])
                    ):
                        # The short cut: what `add_row` would do, at half the cost.
                        place = runner.id * width
                        memory[place : place + width] = obs.tobytes()
                        # Ctrl-C: no call may come between these stores, or half a row is written.
                        integers = runner.integers
                        row[SLOT_AT] = slot
                        floats[REWARD_AT] = reward
                        floats[TOTAL_AT] += reward
                        integers[LENGTH_AT] += 1
                        integers[STEPS_AT] += 1
                        continue
                    if add_row(out, runner, obs, reward, 0, info):
                        continue
            coroutine = runner.record(out, result)
        if coroutine is not None:
            out.waiting[runner.id] = coroutine


def add_row(
    out: Writer, runner: Runner, obs: Any, reward: Any, flags: int, info: dict[Any, Any]
) -> bool:
    """Copy one result, and write its row.

    If a float cannot stand for the reward exactly, do nothing and return false.
    """
    reward_type = 0
    if type(reward) is not float:
        reward_type = _REWARD_TYPE_INDEX.get(type(reward), 0)
        if not reward_type or (type(reward) is int and reward.bit_length() > _EXACT_BITS):
            return False
        reward = float(reward)
        if not -_EXACT_LIMIT < reward < _EXACT_LIMIT:
            return False

    frozen_info = freeze_info(info, out.is_local) if info else None
    slot, layout, width, memory = out.slot
    carried: list[Any] = []
    if layout is None or not _store(layout, obs, memory, runner.id * width, carried):
        slot = NO_SLOT
        out.carry_obs(runner, obs)
    elif carried:
        out.carry_obs(runner, carried)
    if frozen_info is not None:
        out.infos[runner.id] = frozen_info

    row = runner.row
    floats = runner.floats
    integers = runner.integers
    is_step = not flags or was_stepped(flags)
    was_over = row[FLAGS_AT] & DONE
    # Ctrl-C: no call may come between the stores from here on, or half a row is written.
    if flags == WAS_RESET or (is_step and was_over):  # A new episode begins.
        floats[TOTAL_AT] = 0.0
        integers[LENGTH_AT] = 0
    if is_step:
        floats[TOTAL_AT] = reward if row[IS_TOTAL_AT] else floats[TOTAL_AT] + reward
        integers[LENGTH_AT] += 1
        integers[STEPS_AT] += 1
        ends_episode = flags & DONE
    else:  # An episode that is cut short counts, unless it had no step or has been counted.
        ends_episode = integers[LENGTH_AT] and not (flags & REPLAYED or was_over)
    if ends_episode:
        flags |= COUNTED
        integers[EPISODES_AT] += 1
    row[FLAGS_AT] = flags
    row[SLOT_AT] = slot
    row[TYPE_AT] = reward_type
    floats[REWARD_AT] = reward
    return True


def _store(layout: Any, value: Any, memory: memoryview, base: int, carried: list[Any]) -> bool:
    """Write `value` at `base` by its layout, and return whether it fits.

    Whatever the layout has no place for is added to `carried`.
    """
    if layout is None:
        carried.append(value)
        return True
    if type(value) is not layout.kind:
        return False
    if type(layout) is Branch:
        kind, keys, children = layout
        if len(value) != len(keys) or (kind is not tuple and not _has_keys(value, keys)):
            return False
        for key, child in zip(keys, children):  # A generator is slower.
            if not _store(child, value[key], memory, base, carried):
                return False
        return True
    kind, dtype, shape, start, size = layout
    start += base
    if kind is not _NDARRAY:
        if kind is int and not -(2**63) <= value < 2**63:
            return False
        struct.pack_into(dtype.char, memory, start, value)
    elif value.shape != shape or not (value.dtype is dtype or _is_same_dtype(value.dtype, dtype)):
        return False
    elif size <= _SMALL_BYTES:
        memory[start : start + size] = value.tobytes()
    else:
        _NDARRAY(shape, dtype, memory, start)[...] = value
    return True


def _has_keys(value: Any, keys: tuple[Any, ...]) -> bool:
    """Equal keys may differ in type, as a StrEnum and its text do."""
    return tuple(value) == keys and list(map(type, value)) == list(map(type, keys))


def _is_same_dtype(found: Any, wanted: Any) -> bool:
    """Equality ignores a dtype's metadata, which the buffer would lose."""
    return bool(found == wanted) and found.metadata is None


def _load_for_step(switchboard: Any, new: Any) -> None:
    if new.steps_with_torch or switchboard.with_torch is not switchboard.own:
        switchboard.load_for_step(new)
    else:  # torch's stream stays as it is.
        load_streams(switchboard, new)


def load_streams(switchboard: Any, new: Any) -> None:
    """Save the global random streams to `switchboard.loaded`, and put `new` in their place.

    `switchboard.views` are the memory of the streams, and `saved` is a copy of them all, end to
    end. See `_envs/global_rng.py`.
    """
    python, numpy, gaussian = switchboard.views
    numpy_at = len(python)
    gaussian_at = numpy_at + len(numpy)
    # Another thread's NumPy may be filling a large array without the GIL, but has this lock then.
    # Ctrl-C: no function is called inside, so neither it nor a thread can come between the lines.
    with switchboard.lock:
        old = switchboard.loaded
        old.saved[:numpy_at] = python
        old.saved[numpy_at:gaussian_at] = numpy
        old.saved[gaussian_at:] = gaussian
        old.python_attributes = switchboard.python_stream.__dict__
        python[:] = new.saved[:numpy_at]
        numpy[:] = new.saved[numpy_at:gaussian_at]
        gaussian[:] = new.saved[gaussian_at:]
        switchboard.python_stream.__dict__ = new.python_attributes
        switchboard.loaded = new


def columns(data: bytes) -> tuple[Any, Any, Any]:
    """New arrays of the packed rows' rewards, `terminated` and `truncated`."""
    return rewards_in(data).copy(), flag_array(TERMINATED, data), flag_array(TRUNCATED, data)


def publish(numbers: memoryview, index: int, value: int) -> bool:
    """Set the table's sequence number or an ack, after all earlier writes to shared memory.

    Return whether all of `numbers` now have that value. Of processes that publish at the same time,
    at least one sees the numbers of the others.
    """
    _fence()
    numbers[index] = value
    _fence()
    return numbers.tobytes().count(value) == len(numbers)


def spin(numbers: memoryview, value: int, fd: int, seconds: float) -> bool:
    """Wait without sleeping until all of `numbers` have `value`, and return whether they do.

    If they do, then all that was written before they were published can be read. Give up after
    `seconds`, or when `fd` is readable. An `fd` of -1 is none, and with 0 seconds this only looks.
    """
    wanted = bytes((value,)) * len(numbers)
    deadline = 0.0
    poller = None
    while numbers.tobytes() != wanted:
        if not seconds:
            return False
        if poller is None:
            deadline = perf_counter() + seconds
            poller = select.poll()
            if fd >= 0:
                poller.register(fd, select.POLLIN)
        if perf_counter() > deadline or (fd >= 0 and poller.poll(0)):
            return False
        os.sched_yield()
    _fence()
    return True


def _fence() -> None:
    """Keep the processor from moving reads or writes of memory across this call.

    POSIX has a lock's operations order memory, and Python has no other way to ask for that.
    """
    lock = threading.Lock()  # noqa: TID251  (Nobody else uses it, so it may stay held.)
    with lock:
        pass
    lock.acquire()
