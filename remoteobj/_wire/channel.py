"""Numbered packets over a pair of pipes, which cost half of what a socket does.

A channel never blocks. What the pipe cannot take at once waits in the *backlog*, and the channel's
owner calls `exchange` when a pipe is ready. A large packet goes through shared memory (`shm.py`),
and the pipe carries only its location. `framing.py` describes the bytes.

A channel loses nothing to Ctrl-C. Each read and write records its effect inside the operation that
causes it, and every other step can be repeated. docs/ctrl-c.md explains why that is enough.
"""

from __future__ import annotations

import os
import select
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from io import FileIO
from itertools import repeat
from typing import Any

from remoteobj._system.descriptors import resize_pipe
from remoteobj._wire import framing
from remoteobj._wire.framing import BUNDLE, HEADER, HEADER_SIZE, LOCATION, PLAIN, SHARED, frame_size
from remoteobj._wire.serialize import Bundle, Packet
from remoteobj._wire.shm import ShmRegion, allocate

Deliver = Callable[[int, Packet], None]  # Takes a call's id and its packet.

_LARGE_BYTES = 32 * 1024  # From this size on, shared memory is faster than the pipe.
_USUAL_PIPE_BYTES = 64 * 1024
_WIDE_PIPE_BYTES = 1024 * 1024
_ATOMIC_WRITE_BYTES = getattr(select, "PIPE_BUF", 0)  # A pipe takes all of such a write, or none.


class _Transfer:
    """Some bytes that may take several system calls to write or to read."""

    __slots__ = ("counts", "data")

    def __init__(self, data: Any, done: int = 0) -> None:
        self.data = data
        # How many bytes each system call has moved. A read that found nothing gives `None`.
        self.counts: list[Any] = [done]

    def bytes_done(self) -> int:
        """Add up the counts, and replace them by their sum so that the list stays short."""
        done = 0
        for count in self.counts:
            done += count or 0
        self.counts = [done]
        return done


class Channel:
    """One end of the connection between a caller and a worker.

    Each header says which message its sender has finished reading. That tells the other end when it
    may use its shared memory again. The id 0 is for a message outside the order of calls: it never
    changes `last_sent` or `last_read`, and so it never goes through shared memory.
    """

    # Whether what cannot be written at once is copied, so that the sender may change it meanwhile.
    copies_backlog = True

    def __init__(
        self, reader: FileIO, writer: FileIO, incoming: ShmRegion, outgoing: ShmRegion
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._incoming = incoming
        self._outgoing = outgoing
        self.read_fd = reader.fileno()
        self.write_fd = writer.fileno()
        os.set_blocking(self.read_fd, False)
        os.set_blocking(self.write_fd, False)

        self.last_sent = 0  # The id of the last message that was written or put in the backlog.
        self.last_read = 0  # The id of the last message that was delivered.
        self._peer_has_read = 0  # The other end's `last_read`, according to its latest header.
        self.backlog: deque[_Transfer] = deque()
        self._inbox = bytearray()  # Bytes that have been read, and not yet delivered.
        self._large_frame: _Transfer | None = None  # While this is being read, the inbox is empty.
        self._copied_out: memoryview | None = None  # A message from shared memory, until delivered.

        # Ctrl-C: these two run no Python code, so no interrupt can arrive inside them.
        self._write: Callable[[Any], int] = partial(os.write, self.write_fd)
        self._reads = map(reader.read, repeat(_LARGE_BYTES))

    def send(self, call_id: int, packet: Packet) -> None:
        """Queue `packet`, and start writing it if nothing is ahead of it."""
        # Hot path: a small packet is framed and written here, with no call of a Python function.
        further_pieces: Sequence[Any] = ()
        if type(packet) is bytes and len(packet) < _LARGE_BYTES:
            if self._outgoing.is_oversized:
                self._outgoing.shrink(self._peer_has_read)
            frame = HEADER.pack(call_id, self.last_read, PLAIN, len(packet)) + packet
        else:
            frame, *further_pieces = self._frame_bundle(call_id, framing.bundle(packet))

        if len(frame) <= _ATOMIC_WRITE_BYTES and not further_pieces and not self.backlog:
            previous = self.last_sent
            try:
                # Ctrl-C: an interrupt can come just after the write, but not just before it. So
                # `last_sent` is set first, or a message could be sent without a record.
                self.last_sent = call_id or previous
                self._write(frame)
                return
            except (BlockingIOError, BrokenPipeError):
                self.last_sent = previous

        is_first = not self.backlog
        transfers = [_Transfer(piece) for piece in (frame, *further_pieces)]
        # Ctrl-C: `+=` is no call, unlike `extend`. A message is queued exactly if it is recorded.
        self.last_sent = call_id or self.last_sent
        self.backlog += transfers
        if is_first:
            self.flush()

    def _frame_bundle(self, call_id: int, pieces: list[Any]) -> list[Any]:
        """Return what to write to the pipe for a bundle. A large one goes into shared memory."""
        kind = BUNDLE
        size = sum(map(len, pieces))
        if size >= _LARGE_BYTES and call_id:
            offset = self._outgoing.write(pieces, size, call_id, self._peer_has_read)
            if offset is not None:
                pieces = [LOCATION.pack(offset, size)]
                kind = SHARED
                size = LOCATION.size
        pieces = [HEADER.pack(call_id, self.last_read, kind, size), *pieces]
        if self.copies_backlog or size < _LARGE_BYTES:
            return [b"".join(pieces)]
        return pieces

    def flush(self) -> bool:
        """Write as much of the backlog as the pipe takes now. Return whether it took anything."""
        backlog = self.backlog
        moved = False
        while backlog:
            transfer = backlog[0]
            written = transfer.bytes_done()
            rest = memoryview(transfer.data)[written:] if written else transfer.data
            try:
                # Ctrl-C: the write happens inside `+=`, so its count cannot be lost. If it were,
                # the same bytes would be written twice.
                transfer.counts += map(self._write, (rest,))
            except BlockingIOError:
                break
            except BrokenPipeError:  # Reading reports the end, after the peer's last messages.
                backlog.clear()
                break
            moved = True
            if transfer.counts[-1] < len(rest):
                break
            backlog.popleft()
        return moved

    def exchange(self, deliver: Deliver) -> bool:
        """Write once and read once, and pass each whole message to `deliver`.

        If `deliver` is interrupted, the next exchange delivers the same message again. Return
        whether any bytes moved. Raise `EOFError` once the peer is gone.
        """
        # Hot path: a small message is read and delivered here, without helper functions.
        moved = self.flush() if self.backlog else False
        if self._large_frame is not None:
            has_read = self._read_large_frame(self._large_frame, deliver)
            return has_read or moved

        inbox = self._inbox
        if not inbox or len(inbox) < frame_size(inbox):
            # Ctrl-C: this loop reads only once. `for` stores the bytes with no interrupt between,
            # where `chunk = reader.read()` could lose them. No call may precede the `+=`.
            for chunk in self._reads:
                if not chunk:
                    if chunk is None:  # There is nothing to read yet.
                        return moved
                    raise EOFError
                inbox += chunk
                break

        while len(inbox) >= HEADER_SIZE:
            call_id, self._peer_has_read, kind, size = HEADER.unpack_from(inbox)
            end = HEADER_SIZE + size
            if len(inbox) < end:
                if size >= _LARGE_BYTES:
                    self._begin_large_frame(inbox, end)
                break
            body = inbox[HEADER_SIZE:end]
            packet = body if kind == PLAIN else self._open_bundle(kind, body)
            deliver(call_id, packet)
            # Ctrl-C: the message is removed only after its delivery, and with no call between
            # these lines. Otherwise it could be read again from memory that was given back.
            self.last_read = call_id or self.last_read
            self._copied_out = None
            inbox = inbox[end:]
            self._inbox = inbox
        return True

    def _open_bundle(self, kind: int, body: bytearray) -> Bundle:
        if kind != SHARED:
            return framing.unbundle(memoryview(body))
        # Ctrl-C: `discard` may erase the message, so a repeated delivery must use the same copy.
        if self._copied_out is None:
            offset, size = LOCATION.unpack(body)
            self._copied_out = self._incoming.read(offset, size)
            self._incoming.discard(offset, size)
        return framing.unbundle(self._copied_out)

    def _begin_large_frame(self, start: bytearray, size: int) -> None:
        """Arrange to read the rest of a frame straight into memory that its arrays can keep."""
        frame = allocate(size)
        frame[: len(start)] = start
        # Ctrl-C: one statement, so that the frame's start is never in both places, or in neither.
        self._large_frame, self._inbox = _Transfer(frame, len(start)), bytearray()
        resize_pipe(self.read_fd, _WIDE_PIPE_BYTES)

    def _read_large_frame(self, transfer: _Transfer, deliver: Deliver) -> bool:
        """Read once, and deliver the frame if it is whole. Return whether there was progress."""
        frame = transfer.data
        filled = transfer.bytes_done()
        if filled < len(frame):
            # Ctrl-C: the read happens inside `+=`, so its count cannot be lost.
            transfer.counts += map(self._reader.readinto, (frame[filled:],))
            count = transfer.counts[-1]
            if count is None:
                return False
            if count == 0:
                raise EOFError
            if filled + count < len(frame):
                return True
        call_id = HEADER.unpack_from(frame)[0]
        deliver(call_id, framing.unbundle(frame[HEADER_SIZE:]))
        # Ctrl-C: the frame is dropped only after its delivery, with no call between these lines.
        self.last_read = call_id or self.last_read
        self._large_frame = None
        resize_pipe(self.read_fd, _USUAL_PIPE_BYTES)  # All of a user's pipes share one allowance.
        return True

    def release(self) -> None:
        """Close both pipes, and drop whatever was partly written or read."""
        self.backlog.clear()
        self._large_frame = None
        # A later write must raise. The bare descriptor's number might by then be another file's.
        self._write = self._writer.write
        self._reader.close()
        self._writer.close()
