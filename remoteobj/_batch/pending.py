"""A step from when it is begun until it is read, and the slot that it writes its observations to.

Each env has several slots in the observation buffer. A step must not write a slot that somebody may
still read, nor one that an earlier step may still write. `Slots` finds it one that is safe.
"""

from remoteobj._batch.reader import Reader
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall
from remoteobj._envs.writer import RowWriter
from remoteobj._step.obs_buffer import NO_SLOT
from remoteobj._wire.exceptions import Failure
from remoteobj._workers.call import SENT


class PendingStep:
    """One step of some envs, whether it goes in lockstep or by message."""

    # Hot path: each step makes one of these, so the defaults are left to the class.

    # A call for each shard, once the step goes by message. It is `None` while it is in lockstep.
    calls: list[ShardCall] | None = None
    # Whether a thread or task is waiting to read the result. Whoever waits clears this in a
    # `finally`, so it is also false after Ctrl-C or a cancel.
    is_wanted = True

    # The other fields are for a step that begins in lockstep.
    sequence = 0  # Its sequence number in the table.
    awaits_recv = False  # `send` has left it running, and `InFlight` does not have it.
    local_outcome: RowWriter | Failure | None = None  # That of the envs in the caller, once known.

    def __init__(self, selection: Selection) -> None:
        self.selection = selection

    def needs_its_slot(self) -> bool:
        """Whether the step's slot may yet be read for its result, or written by a worker."""
        if self.is_wanted:
            return True
        if not self.calls:
            return False
        # Ctrl-C: a call that was interrupted before it was sent is never done, and does not count.
        return any(call.state is SENT or call.worker.queue for call in self.calls if not call.done)


class Slots:
    """Chooses the slot for each step.

    A step gets a slot that has no latest result of its envs. It gets `NO_SLOT` if there is none, or
    if an earlier step of those envs still needs its slot. Its observations are then carried beside
    its rows, which is slower but always safe.
    """

    def __init__(self, reader: Reader, whole: Selection) -> None:
        self._buffers = reader.buffers
        self._latest_slots = reader.latest.slots
        self._whole = whole
        # The last step of the whole batch, and each env's last step through a view, to get a slot.
        self.last_whole_step: PendingStep | None = None
        self._last_step_by_env: dict[int, PendingStep] = {}

    def exist(self) -> bool:
        """Whether the batch has a buffer at all."""
        return self._buffers.current is not None

    def claim(self, step: PendingStep) -> int:
        """Return a slot for `step`, or `NO_SLOT`. The group's lock must be held."""
        buffer = self._buffers.current
        if buffer is None:
            return NO_SLOT

        earlier = self.last_whole_step
        if earlier and earlier is not step:
            if earlier.needs_its_slot():
                return NO_SLOT
            self.last_whole_step = None

        if step.selection is self._whole:
            if self._last_step_by_env:
                for earlier in set(self._last_step_by_env.values()):
                    if earlier.needs_its_slot():
                        return NO_SLOT
                self._last_step_by_env = {}
            self.last_whole_step = step
            occupied = self._latest_slots
        else:
            # Hot path: each step of a view comes here, and `map` runs no Python code for an env.
            ids = step.selection.ids
            for earlier in set(map(self._last_step_by_env.get, ids)):
                if earlier and earlier.needs_its_slot():
                    return NO_SLOT
            self._last_step_by_env.update(dict.fromkeys(ids, step))
            occupied = bytearray(map(self._latest_slots.__getitem__, ids))

        for slot in buffer.slots:
            if slot not in occupied:
                return slot
        return NO_SLOT
