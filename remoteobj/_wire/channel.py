"""Numbered packets over a pair of pipes, which cost half of what a socket does.

A channel never blocks, and loses nothing to Ctrl-C.

CPython raises KeyboardInterrupt only on entering a function, on jumping back in a loop, and after
a call has returned. So `n = pipe.write(data)` can write and lose `n`, but
`log += map(pipe.write, [data])` cannot, because the write happens inside an operator. Every read
and write here records its effect in such a way, and every other step can be repeated.
"""

import os
import select
from collections import deque
from collections.abc import Callable
from functools import partial
from io import FileIO
from itertools import repeat
from typing import Any

from remoteobj._wire import framing
from remoteobj._wire.framing import BUNDLE, HEADER, HEADER_SIZE, PLACE, PLAIN, SHARED, frame_size
from remoteobj._wire.serialize import Packet
from remoteobj._wire.shm import ShmRegion

Deliver = Callable[[int, Packet], None]

_LARGE = 32 * 1024  # From this size on, shared memory beats the pipe.
_LONGEST_READ = 64 * 1024  # What a pipe holds.
_WHOLE_OR_NOTHING = getattr(select, "PIPE_BUF", 0)  # A pipe never takes part of such a write.


class Channel:
    def __init__(
        self, reader: FileIO, writer: FileIO, incoming: ShmRegion, outgoing: ShmRegion
    ) -> None:
        self._reader, self._writer = reader, writer
        self.read_fd, self.write_fd = reader.fileno(), writer.fileno()
        for fd in self.read_fd, self.write_fd:
            os.set_blocking(fd, False)
        self.last_sent = 0
        self.last_read = 0
        # Each entry is a frame, followed by the counts of its bytes that have been written.
        self.backlog: deque[list[Any]] = deque()
        self._inbox = bytearray()
        self._outgoing, self._incoming = outgoing, incoming
        self._peer_has_read = 0
        self._write: Callable[[Any], int] = partial(os.write, self.write_fd)
        self._short_reads = map(reader.read, repeat(_LARGE))

    def send(self, number: int, packet: Packet) -> None:
        """Queue a copy of `packet`, and start writing it if nothing is ahead."""
        data, buffers = packet
        if buffers or len(data) >= _LARGE:
            frame = self._frame_bundle(number, framing.bundle(packet))
        else:
            frame = HEADER.pack(number, self.last_read, PLAIN, len(data)) + data
        if len(frame) <= _WHOLE_OR_NOTHING and not self.backlog:
            previous = self.last_sent
            try:
                self.last_sent = number  # No interrupt can come between this and the write.
                self._write(frame)
                return
            except (BlockingIOError, BrokenPipeError):
                self.last_sent = previous
        first = not self.backlog
        self.last_sent = number
        self.backlog.append([frame, 0])
        if first:
            self.flush()

    def _frame_bundle(self, number: int, pieces: list[Any]) -> bytes:
        kind, size = BUNDLE, sum(map(len, pieces))
        if size >= _LARGE:
            offset = self._outgoing.write(pieces, size, number, self._peer_has_read)
            if offset is not None:
                pieces, kind, size = [PLACE.pack(offset, size)], SHARED, PLACE.size
        return b"".join([HEADER.pack(number, self.last_read, kind, size), *pieces])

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
        inbox = self._inbox
        had, reads = len(inbox), self._short_reads
        if had:  # Stop at the end of a large frame, so that its arrays can keep the inbox's memory.
            missing = frame_size(inbox) - had
            reads = map(self._reader.read, [min(missing, _LONGEST_READ)] if missing > 0 else [])
        for chunk in reads:
            if not chunk:
                if chunk is None:
                    return moved
                raise EOFError
            inbox += chunk
            break
        while len(inbox) >= HEADER_SIZE:
            number, peer_has_read, kind, size = HEADER.unpack_from(inbox)
            end = HEADER_SIZE + size
            if len(inbox) < end:
                break
            self._peer_has_read = peer_has_read
            if kind == PLAIN:
                deliver(number, (inbox[HEADER_SIZE:end], ()))
            else:
                deliver(number, self._open_bundle(kind, inbox[:end] if inbox[end:] else inbox))
            self.last_read = number
            self._inbox = inbox = inbox[end:]
        return True

    def release(self) -> None:
        self.backlog.clear()
        self._write = self._writer.write  # Raises, where a bare number might have been reused.
        self._reader.close()
        self._writer.close()

    def _open_bundle(self, kind: int, frame: bytearray) -> Packet:
        body = memoryview(frame)[HEADER_SIZE:]
        if kind == SHARED:
            body = self._incoming.read(*PLACE.unpack(body))
        return framing.unbundle(body)
