"""Numbered packets over a pair of pipes, which cost half of what a socket does.

A channel never blocks, and loses nothing to Ctrl-C.

CPython raises KeyboardInterrupt only on entering a function, on jumping back in a loop, and after
a call has returned. So `n = pipe.write(data)` can write and lose `n`, but
`log += map(pipe.write, [data])` cannot, because the write happens inside an operator. Every read
and write here records its effect in such a way, and every other step can be repeated.
"""

from __future__ import annotations

import os
import select
from collections import deque
from collections.abc import Callable
from functools import partial
from io import FileIO
from itertools import repeat
from typing import Any

from remoteobj._system.descriptors import resize_pipe
from remoteobj._wire import framing
from remoteobj._wire.framing import BUNDLE, HEADER, HEADER_SIZE, PLACE, PLAIN, SHARED, frame_size
from remoteobj._wire.serialize import Bundle, Packet
from remoteobj._wire.shm import ShmRegion, allocate

Deliver = Callable[[int, Packet], None]

_LARGE = 32 * 1024  # From this size on, shared memory beats the pipe.
_USUAL_PIPE, _WIDE_PIPE = 64 * 1024, 1024 * 1024
_WHOLE_OR_NOTHING = getattr(select, "PIPE_BUF", 0)  # A pipe never takes part of such a write.


class Channel:
    # Whether what cannot be written at once is copied, so that the sender may change it meanwhile.
    copies_backlog = True

    def __init__(
        self, reader: FileIO, writer: FileIO, incoming: ShmRegion, outgoing: ShmRegion
    ) -> None:
        self._reader, self._writer = reader, writer
        self.read_fd, self.write_fd = reader.fileno(), writer.fileno()
        for fd in self.read_fd, self.write_fd:
            os.set_blocking(fd, False)
        self.last_sent = 0
        self.last_read = 0
        # Each entry is some bytes, followed by the counts of them that have been written.
        self.backlog: deque[list[Any]] = deque()
        self._inbox = bytearray()
        self._large_frame: list[Any] = []  # Like such an entry, for a frame that is being read.
        self._copied_out: memoryview | None = None  # A shared message, until it is delivered.
        self._outgoing, self._incoming = outgoing, incoming
        self._peer_has_read = 0
        self._write: Callable[[Any], int] = partial(os.write, self.write_fd)
        self._reads = map(reader.read, repeat(_LARGE))

    def send(self, call_id: int, packet: Packet) -> None:
        """Queue `packet`, and start writing it if nothing is ahead. Id 0 is outside the order."""
        if type(packet) is bytes and len(packet) < _LARGE:
            if self._outgoing.is_oversized:
                self._outgoing.shrink(self._peer_has_read)
            frame, more = HEADER.pack(call_id, self.last_read, PLAIN, len(packet)) + packet, None
        else:
            frame, *more = self._frame_bundle(call_id, framing.bundle(packet))
        if len(frame) <= _WHOLE_OR_NOTHING and not more and not self.backlog:
            previous = self.last_sent
            try:
                self.last_sent = call_id or previous  # No interrupt comes before the write.
                self._write(frame)
                return
            except (BlockingIOError, BrokenPipeError):
                self.last_sent = previous
        first, entries = not self.backlog, [[piece, 0] for piece in (frame, *(more or ()))]
        self.last_sent = call_id or self.last_sent
        self.backlog += entries
        if first:
            self.flush()

    def _frame_bundle(self, call_id: int, pieces: list[Any]) -> list[Any]:
        kind, size = BUNDLE, sum(map(len, pieces))
        if size >= _LARGE and call_id:
            offset = self._outgoing.write(pieces, size, call_id, self._peer_has_read)
            if offset is not None:
                pieces, kind, size = [PLACE.pack(offset, size)], SHARED, PLACE.size
        pieces = [HEADER.pack(call_id, self.last_read, kind, size), *pieces]
        return [b"".join(pieces)] if self.copies_backlog or size < _LARGE else pieces

    def flush(self) -> bool:
        """Write what the pipe takes now. Return whether it took anything."""
        backlog = self.backlog
        moved = False
        while backlog:
            entry = backlog[0]
            if len(entry) > 2:
                entry[1:] = [entry[1] + entry[2]]
            frame, written = entry
            rest = memoryview(frame)[written:] if written else frame
            try:
                entry += map(self._write, (rest,))
            except BlockingIOError:
                break
            except BrokenPipeError:  # Reading reports the end, after the peer's last messages.
                backlog.clear()
                break
            moved = True
            if entry[2] < len(rest):
                break
            backlog.popleft()
        return moved

    def exchange(self, deliver: Deliver) -> bool:
        """Write and read once, and `deliver` each whole message: again, if that is interrupted.

        Return whether any bytes moved. Raise EOFError once the peer is gone.
        """
        moved = self.flush() if self.backlog else False
        if self._large_frame:
            return self._read_large_frame(deliver) or moved
        inbox = self._inbox
        if not inbox or len(inbox) < frame_size(inbox):
            for chunk in self._reads:
                if not chunk:
                    if chunk is None:
                        return moved
                    raise EOFError
                inbox += chunk
                break
        while len(inbox) >= HEADER_SIZE:
            call_id, self._peer_has_read, kind, size = HEADER.unpack_from(inbox)
            end = HEADER_SIZE + size
            if len(inbox) < end:
                if size >= _LARGE:  # The rest is read straight into memory that arrays can keep.
                    frame = allocate(end)
                    frame[: len(inbox)] = inbox
                    self._large_frame, self._inbox = [frame, len(inbox)], bytearray()
                    resize_pipe(self.read_fd, _WIDE_PIPE)
                break
            body = inbox[HEADER_SIZE:end]
            deliver(call_id, body if kind == PLAIN else self._open_bundle(kind, body))
            self.last_read, self._copied_out = call_id or self.last_read, None
            self._inbox = inbox = inbox[end:]
        return True

    def _read_large_frame(self, deliver: Deliver) -> bool:
        entry = self._large_frame
        if len(entry) > 2:
            entry[1:] = [entry[1] + (entry[2] or 0)]
        frame, filled = entry
        if filled < len(frame):
            entry += map(self._reader.readinto, (frame[filled:],))
            if entry[2] == 0:
                raise EOFError
            if entry[2] != len(frame) - filled:
                return entry[2] is not None
        call_id = HEADER.unpack_from(frame)[0]
        deliver(call_id, framing.unbundle(frame[HEADER_SIZE:]))
        self.last_read, self._large_frame = call_id or self.last_read, []
        resize_pipe(self.read_fd, _USUAL_PIPE)  # All of a user's pipes share one allowance.
        return True

    def release(self) -> None:
        self.backlog.clear()
        self._large_frame = []
        self._write = self._writer.write  # Raises, where a bare number might have been reused.
        self._reader.close()
        self._writer.close()

    def _open_bundle(self, kind: int, body: bytearray) -> Bundle:
        if kind != SHARED:
            return framing.unbundle(memoryview(body))
        if self._copied_out is None:
            self._copied_out = self._incoming.read(*PLACE.unpack(body))
            self._incoming.discard(*PLACE.unpack(body))
        return framing.unbundle(self._copied_out)
