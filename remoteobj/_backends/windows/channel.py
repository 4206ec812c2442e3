"""Carries numbered packets over two ring buffers in shared memory, one for each direction.

The channel never blocks, and loses nothing to Ctrl-C. Think of each direction as an endless stream
of bytes, in which each byte has a *position*. The ring holds the bytes between two counters: how
far the reader has read, and how far the writer has written. A copy to or from a position can be
repeated, and takes effect only by one store to a counter.

`_wire/framing.py` describes the frames in the stream. A frame may be larger than the ring.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import mmap
from collections import deque
from typing import NamedTuple

from remoteobj._backends.windows.waiting import Event, reset_event, set_event
from remoteobj._wire import framing
from remoteobj._wire.channel import Deliver
from remoteobj._wire.framing import BUNDLE, HEADER, HEADER_SIZE, PLAIN
from remoteobj._wire.serialize import Bundle, Packet
from remoteobj._wire.shm import allocate

_RING_BYTES = 2**20
_COUNTER_BYTES = 64  # The counters come first, in a cache line of their own.
# The indices of the two counters.
_WRITTEN = 0
_READ = 1

# Takes the place of a released channel's event, so that a wait for that channel ends at once.
_ALWAYS_SET = Event()
set_event(_ALWAYS_SET)


def section(name: str, size: int) -> mmap.mmap:
    """Create or open shared memory, which lasts as long as any process has it open."""
    return mmap.mmap(-1, size, tagname=name)


class _Ring:
    """The buffer for one direction. A copy that reaches its end continues at its start."""

    def __init__(self, name: str) -> None:
        memory = memoryview(section(name, _COUNTER_BYTES + _RING_BYTES))
        self.counters = memory[:_COUNTER_BYTES].cast("Q")
        self._data = memory[_COUNTER_BYTES:]

    def copy_in(self, position: int, data: memoryview) -> None:
        start = position % _RING_BYTES
        head = data[: _RING_BYTES - start]
        self._data[start : start + len(head)] = head
        self._data[: len(data) - len(head)] = data[len(head) :]

    def copy_out(self, position: int, target: memoryview) -> None:
        start = position % _RING_BYTES
        head = self._data[start : start + len(target)]
        target[: len(head)] = head
        target[len(head) :] = self._data[: len(target) - len(head)]


class _Frame(NamedTuple):
    """A message that is being written or read, and its positions in the stream."""

    start: int
    end: int
    data: memoryview

    def between(self, start: int, end: int) -> memoryview:
        """The frame's bytes from one position of the stream to another."""
        return self.data[start - self.start : end - self.start]


class RingChannel:
    """One end of the link, with the interface of `Channel` in `_wire/channel.py`.

    `ours` and `theirs` name the two ends. Each end has one event, which stands in for both of its
    descriptors. The other end sets that event when there is more to read or more room to write.
    """

    def __init__(self, name: str, ours: str, theirs: str) -> None:
        self._incoming = _Ring(f"{name}-to-{ours}")
        self._outgoing = _Ring(f"{name}-to-{theirs}")
        self.read_fd: int = Event(f"{name}-wake-{ours}")
        self.write_fd: int = self.read_fd
        self._peer = Event(f"{name}-wake-{theirs}")
        # The ids of the last packets sent and read. A packet with the id 0 changes neither.
        self.last_sent = 0
        self.last_read = 0
        self.backlog: deque[_Frame] = deque()  # The frames that are not wholly written yet.
        self._queued = 0  # The position after the last frame that `send` has accepted.
        self._arriving: _Frame | None = None  # The frame that is being read.

    def send(self, call_id: int, packet: Packet) -> None:
        """Queue a copy of `packet`, and write as much as the ring has room for."""
        if isinstance(packet, Bundle):
            kind = BUNDLE
            pieces = framing.bundle(packet)
        else:
            kind = PLAIN
            pieces = [packet]
        header = HEADER.pack(call_id, 0, kind, sum(map(len, pieces)))
        data = memoryview(b"".join([header, *pieces]))
        frame = _Frame(self._queued, self._queued + len(data), data)
        # Ctrl-C: no call may come between these lines, or a frame would count as sent and be lost.
        self.last_sent = call_id or self.last_sent
        self._queued = frame.end
        self.backlog += (frame,)
        self._write()

    def flush(self) -> bool:
        """Write what the ring has room for now. Return whether that was anything."""
        reset_event(self.read_fd)  # First, so that a change from now on sets the event again.
        return self._write()

    def _write(self) -> bool:
        counters = self._outgoing.counters
        moved = False
        while self.backlog:
            frame = self.backlog[0]
            position = counters[_WRITTEN]
            end = min(frame.end, counters[_READ] + _RING_BYTES)
            if end > position:
                self._outgoing.copy_in(position, frame.between(position, end))
                # Ctrl-C: no call may come between these lines, or the peer would not be woken.
                counters[_WRITTEN] = end
                set_event(self._peer)
                moved = True
            elif end < frame.end:  # The ring is full.
                break
            if end == frame.end:
                self.backlog.popleft()
        return moved

    def exchange(self, deliver: Deliver) -> bool:
        """Write and read what is possible now, and `deliver` each whole packet.

        Return whether anything moved. If Ctrl-C interrupts a delivery, the next call repeats it.
        """
        moved = self.flush()
        ring = self._incoming
        counters = ring.counters
        while True:
            position = counters[_READ]
            written = counters[_WRITTEN]
            frame = self._arriving
            if frame is None:
                if written - position < HEADER_SIZE:
                    return moved
                frame = _empty_frame_at(ring, position)
                self._arriving = frame
            end = min(frame.end, written)
            if end > position:
                ring.copy_out(position, frame.between(position, end))
                # Ctrl-C: no call may come between this store and `set_event`, or a peer that is
                # waiting for room would not be woken.
                counters[_READ] = end
                if counters[_WRITTEN] - position > _RING_BYTES // 2:
                    set_event(self._peer)
                moved = True
            if end < frame.end:
                return moved
            call_id, _, kind, _ = HEADER.unpack_from(frame.data)
            body = frame.data[HEADER_SIZE:]
            deliver(call_id, bytes(body) if kind == PLAIN else framing.unbundle(body))
            # Ctrl-C: the frame is dropped only after its delivery, and together with this record.
            self.last_read = call_id or self.last_read
            self._arriving = None
            moved = True

    def release(self) -> None:
        """Drop our references, so that each handle is closed once no other thread is using it."""
        self.backlog.clear()
        self.read_fd = _ALWAYS_SET
        self.write_fd = _ALWAYS_SET
        self._arriving = None
        self._incoming = None  # type: ignore[assignment]
        self._outgoing = None  # type: ignore[assignment]
        self._peer = None  # type: ignore[assignment]


def _empty_frame_at(ring: _Ring, position: int) -> _Frame:
    """Make room for the frame whose header is at `position`, without consuming any of it."""
    header = allocate(HEADER_SIZE)
    ring.copy_out(position, header)
    size = framing.frame_size(header)
    return _Frame(position, position + size, allocate(size))
