"""A step from when it is sent until it is read, and the slot that it writes its observations to."""

from typing import Any

from remoteobj._batch.reader import Reader
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall
from remoteobj._step.obs_buffer import NO_SLOT
from remoteobj._workers.call import SENT


class PendingStep:
    calls: list[ShardCall] | None = None  # One for each shard, unless it is at the table.
    is_wanted = True  # Somebody is yet to read its result.
    sequence = 0  # For these three, see `lockstep.py`.
    is_sent = False
    own_outcome: Any = None

    def __init__(self, selection: Selection) -> None:
        self.selection = selection

    def needs_its_slot(self) -> bool:
        if self.is_wanted or not self.calls:
            return self.is_wanted
        # A call that was interrupted before it was sent is never done.
        return any(call.state is SENT or call.worker.queue for call in self.calls if not call.done)


class Slots:
    """A step gets a slot that holds no latest result of its envs, unless another step of theirs
    still needs one. Otherwise its observations are carried beside its rows.
    """

    def __init__(self, reader: Reader, whole: Selection) -> None:
        self._reader, self._whole, self._latest = reader, whole, reader.latest.slots
        self.of_whole: PendingStep | None = None
        self._of_env: dict[int, PendingStep] = {}

    def claim(self, step: PendingStep) -> int:
        """For use under the group's lock."""
        if (buffer := self._reader.buffer) is None:
            return NO_SLOT
        earlier = self.of_whole
        if earlier and earlier is not step:
            if earlier.needs_its_slot():
                return NO_SLOT
            self.of_whole = None
        if step.selection is self._whole:
            if self._of_env:
                if any(each.needs_its_slot() for each in set(self._of_env.values())):
                    return NO_SLOT
                self._of_env = {}
            self.of_whole, held = step, self._latest
        else:
            ids = step.selection.ids
            for earlier in set(map(self._of_env.get, ids)):
                if earlier and earlier.needs_its_slot():
                    return NO_SLOT
            self._of_env.update(dict.fromkeys(ids, step))
            held = bytearray(map(self._latest.__getitem__, ids))
        for slot in buffer.slots:
            if slot not in held:
                return slot
        return NO_SLOT

    def are_there(self) -> bool:
        return self._reader.buffer is not None
