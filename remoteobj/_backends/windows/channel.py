"""Numbered packets over two rings of shared memory. It never blocks, and loses nothing to Ctrl-C.

Each byte has a position in its ring's endless stream. A copy to or from a position can be repeated,
and takes effect by one store to a counter.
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

_RING_BYTES, _COUNTER_BYTES = 2**20, 64
_WRITTEN, _READ = range(2)


def section(name: str, size: int) -> mmap.mmap:
    """Create or open shared memory, which lasts as long as any process has it open."""
    return mmap.mmap(-1, size, tagname=name)


class _Ring:
    def __init__(self, name: str) -> None:
        memory = memoryview(section(name, _COUNTER_BYTES + _RING_BYTES))
        self.counters, self._data = memory[:_COUNTER_BYTES].cast("Q"), memory[_COUNTER_BYTES:]

    def copy_in(self, position: int, data: memoryview) -> None:
        head = data[: _RING_BYTES - (start := position % _RING_BYTES)]
        self._data[start : start + len(head)] = head
        self._data[: len(data) - len(head)] = data[len(head) :]

    def copy_out(self, position: int, target: memoryview) -> memoryview:
        head = self._data[(start := position % _RING_BYTES) : start + len(target)]
        target[: len(head)] = head
        target[len(head) :] = self._data[: len(target) - len(head)]
        return target


class _Frame(NamedTuple):
    start: int
    end: int
    data: memoryview


class RingChannel:
    """Has the interface of `Channel`. An end's event is set when it may read or write more."""

    def __init__(self, name: str, ours: str, theirs: str) -> None:
        self._incoming, self._outgoing = _Ring(f"{name}-to-{ours}"), _Ring(f"{name}-to-{theirs}")
        self.read_fd: int = Event(f"{name}-wake-{ours}")
        self.write_fd: int = self.read_fd
        self._peer = Event(f"{name}-wake-{theirs}")
        self.last_sent = self.last_read = 0
        self.backlog: deque[_Frame] = deque()
        self._queued = 0  # The position after the last frame.
        self._arriving: _Frame | None = None

    def send(self, call_id: int, packet: Packet) -> None:
        is_bundle = isinstance(packet, Bundle)
        pieces = framing.bundle(packet) if is_bundle else [packet]
        header = HEADER.pack(call_id, 0, BUNDLE if is_bundle else PLAIN, sum(map(len, pieces)))
        data = memoryview(b"".join([header, *pieces]))
        frame = _Frame(self._queued, self._queued + len(data), data)
        self.last_sent, self._queued = call_id or self.last_sent, frame.end
        self.backlog += (frame,)
        self._write()

    def flush(self) -> bool:
        reset_event(self.read_fd)
        return self._write()

    def _write(self) -> bool:
        counters, moved = self._outgoing.counters, False
        while self.backlog:
            frame, position = self.backlog[0], counters[_WRITTEN]
            end = min(frame.end, counters[_READ] + _RING_BYTES)
            if end > position:
                self._outgoing.copy_in(position, _part(frame, position, end))
                counters[_WRITTEN], moved = end, True
                set_event(self._peer)
            elif end < frame.end:
                break
            if end == frame.end:
                self.backlog.popleft()
        return moved

    def exchange(self, deliver: Deliver) -> bool:
        moved, ring, counters = self.flush(), self._incoming, self._incoming.counters
        while True:
            position, written = counters[_READ], counters[_WRITTEN]
            if (frame := self._arriving) is None:
                if written - position < HEADER_SIZE:
                    return moved
                size = framing.frame_size(ring.copy_out(position, allocate(HEADER_SIZE)))
                frame = self._arriving = _Frame(position, position + size, allocate(size))
            if (end := min(frame.end, written)) > position:
                ring.copy_out(position, _part(frame, position, end))
                counters[_READ], moved = end, True
                if counters[_WRITTEN] - position > _RING_BYTES // 2:  # The peer may be waiting.
                    set_event(self._peer)
            if end < frame.end:
                return moved
            call_id, _, kind, _ = HEADER.unpack_from(frame.data)
            body = frame.data[HEADER_SIZE:]
            deliver(call_id, bytes(body) if kind == PLAIN else framing.unbundle(body))
            self.last_read, self._arriving, moved = call_id or self.last_read, None, True

    def release(self) -> None:
        """Each handle is closed as soon as no other thread is using it."""
        self.backlog.clear()
        self.read_fd = self.write_fd = _ALWAYS_SET
        self._arriving = self._incoming = self._outgoing = self._peer = None  # type: ignore[assignment]


def _part(frame: _Frame, start: int, end: int) -> memoryview:
    return frame.data[start - frame.start : end - frame.start]


set_event(_ALWAYS_SET := Event())
