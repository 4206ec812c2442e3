"""The bytes of a message. This module does no I/O, so every kind of channel can use it.

A *frame* is a header and a body. The header holds the call's id, so a body that cannot be unpickled
still reaches the right command. The body is of one of three kinds:

- `PLAIN`: a packet without buffers, as it is.
- `BUNDLE`: a table, then the pickle, then each of its buffers. The table has the number of these
  sections and the size of each. Each section is aligned, so that arrays can use it where it is.
- `SHARED`: the `LOCATION` in shared memory of such a bundle.
"""

from __future__ import annotations

import struct
from typing import Any

from remoteobj._wire.serialize import Bundle, Packet

PLAIN = 0
BUNDLE = 1
SHARED = 2

# The call's id, the last id that the sender has finished reading, the body's kind, the body's size.
HEADER = struct.Struct("<QQQQ")
HEADER_SIZE = HEADER.size
LOCATION = struct.Struct("<QQ")  # The offset and the size of a bundle in shared memory.

_NUMBER_BYTES = 8  # The size of each number in a bundle's table.
_ALIGNMENT = 16


def frame_size(data: bytes | bytearray | memoryview) -> int:
    """Return the size of the frame that `data` begins with, or of a header if that is not whole."""
    if len(data) < HEADER_SIZE:
        return HEADER_SIZE
    body_size: int = HEADER.unpack_from(data)[-1]
    return HEADER_SIZE + body_size


def bundle(packet: Packet) -> list[Any]:
    """Return the pieces that, end to end, make a packet's `BUNDLE` body. No array is copied."""
    sections = [packet.data, *packet.buffers] if isinstance(packet, Bundle) else [packet]
    table = struct.pack(f"<{len(sections) + 1}Q", len(sections), *map(len, sections))
    pieces = []
    for section in (table, *sections):
        size = len(section)
        if size:
            pieces.append(section)
        padding = -size % _ALIGNMENT
        if padding:
            pieces.append(bytes(padding))
    return pieces


def unbundle(body: memoryview) -> Bundle:
    """Split a `BUNDLE` body into its pickle and its buffers, which use the memory of `body`."""
    (count,) = struct.unpack_from("<Q", body)
    end = _NUMBER_BYTES * (1 + count)
    sections = []
    for size in struct.unpack_from(f"<{count}Q", body, _NUMBER_BYTES):
        padding = -end % _ALIGNMENT
        start = end + padding
        end = start + size
        sections.append(body[start:end])
    return Bundle(sections[0], sections[1:])
