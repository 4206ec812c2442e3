"""Deciding when a batch gets a buffer for observations, and with which layout.

Workers write observations straight into an `ObsBuffer` in shared memory, if they fit its layout.
An observation that does not fit is *carried*: it is frozen, and travels beside the rows. That is
always correct, but slower.

The layout is learnt from a real observation, because many envs declare no space, or a wrong one.
The first observation comes from `reset`, and often has another dtype than those from `step`. So
when most observations of a step are carried, which is called a *miss*, the batch tries a new
buffer. Older buffers stay mapped, since they may still contain an env's latest result.
"""

from contextlib import suppress
from typing import Any

from remoteobj._errors import ClosedError
from remoteobj._step.frozen import thaw
from remoteobj._step.layout import Layout
from remoteobj._step.obs_buffer import NO_SLOT, SLOTS, ObsBuffer, learn_layout
from remoteobj._step.rows import FLAGS_COLUMN, SLOT_COLUMN, WAS_RESET, Rows
from remoteobj._system.locks import new_reentrant_lock
from remoteobj._wire.shm import Memory

_MOST_BUFFERS = 4


class ObsBuffers:
    """All the observation buffers of one batch."""

    def __init__(self, envs: int) -> None:
        self.current: ObsBuffer | None = None  # The buffer that steps write to.
        self.misses = 0  # How many steps in a row were misses.
        # How many misses in a row are put up with. This doubles with each attempt at a layout, so
        # that observations which never fit cost few attempts. It is 0 until the first attempt.
        self.allowed_misses = 0
        self._envs = envs
        self._all: list[ObsBuffer] = []  # Buffer i has the slots from i * SLOTS on.
        self._memory: Memory | None = None  # It is `None` if the workers share no memory with us.
        self._offset = 0
        self._lock = new_reentrant_lock()

    def use_memory(self, memory: Memory | None, offset: int) -> None:
        """Put the buffers in `memory`, from `offset` on."""
        self._memory = memory
        self._offset = offset

    def release(self) -> None:
        """Drop every reference to shared memory."""
        self._memory = None
        self.current = None
        self._all = []

    def of_slot(self, slot: int) -> ObsBuffer | None:
        """The buffer that has `slot`, or `None` for `NO_SLOT`."""
        if slot == NO_SLOT:
            return None
        try:
            return self._all[slot // SLOTS]
        except IndexError:
            raise ClosedError("the batch was closed before this result was read") from None

    def count_step(self, rows: Rows) -> bool:
        """Count a step as a miss or not. Return whether it is time to try another layout."""
        carried = rows.data[SLOT_COLUMN].count(NO_SLOT)
        if 2 * carried > len(rows.ids):
            self.misses += 1
        else:
            self.misses = 0
        return self.misses > self.allowed_misses

    def adapt_to(self, rows: Rows, space: Any) -> ObsBuffer | None:
        """Try to start a buffer for the kind of observation that `rows` had to carry.

        Return the buffer that the workers should be told of, if any. That may be the same as
        before, since a worker may have missed because it never heard of the buffer.
        """
        memory = self._memory
        env = _env_to_learn_from(rows)
        if env is None or memory is None:
            return None
        layout, width = learn_layout(thaw(rows.obs.get(env)), space)
        with self._lock, suppress(OSError):  # With no room to map it, messages carry everything.
            self.misses = 0
            self.allowed_misses = 2 * self.allowed_misses + 1
            is_new_layout = self.current is None or layout != self.current.layout
            if width and is_new_layout and len(self._all) < _MOST_BUFFERS:
                self._add_buffer(memory, layout, width)
        return self.current

    def _add_buffer(self, memory: Memory, layout: Layout, width: int) -> None:
        offset = self.current.end if self.current else self._offset
        first_slot = len(self._all) * SLOTS
        buffer = ObsBuffer(memory, layout, width, self._envs, offset, first_slot)
        # Ctrl-C: no call may come between these lines, or `of_slot` would not find the buffer
        # that steps write to. So this is `+=`, and not `append`.
        self.current = buffer
        self._all += [buffer]


def _env_to_learn_from(rows: Rows) -> int | None:
    """An env whose observation was carried. One from a `step` is preferred to one from a reset."""
    stepped_env = None
    reset_env = None
    slots = rows.data[SLOT_COLUMN]
    for env, slot, flags in zip(rows.ids, slots, rows.data[FLAGS_COLUMN], strict=True):
        if slot != NO_SLOT:
            continue
        if flags & WAS_RESET:
            reset_env = env
        else:
            stepped_env = env
    return reset_env if stepped_env is None else stepped_env
