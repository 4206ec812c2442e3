"""The bytes of a message, with no I/O.

A frame is a header and a body. The header holds the call's id, so a body that cannot be
unpickled still reaches the right command. The body is one of:

- `PLAIN`: a pickle;
- `BUNDLE`: a count, the parts' sizes, then the pickle and its buffers, each aligned;
- `SHARED`: the place in shared memory of such a bundle.
"""

from __future__ import annotations

import struct
from typing import Any

from remoteobj._wire.serialize import Bundle, Packet

PLAIN, BUNDLE, SHARED = range(3)
# Call id, the last id that the sender has finished reading, kind of body, size of body.
HEADER = struct.Struct("<QQQQ")
HEADER_SIZE = HEADER.size
PLACE = struct.Struct("<QQ")  # Offset, size.
_ALIGNMENT = 16


def frame_size(data: bytes | bytearray | memoryview) -> int:
    """How long the first frame is, as far as `data` tells."""
    if len(data) < HEADER_SIZE:
        return HEADER_SIZE
    size: int = HEADER.unpack_from(data)[3]
    return HEADER_SIZE + size


def bundle(packet: Packet) -> list[Any]:
    """The pieces that, end to end, make the packet's bundle."""
    parts = [packet.data, *packet.buffers] if isinstance(packet, Bundle) else [packet]
    table = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
    padded = [piece for part in (table, *parts) for piece in (part, bytes(-len(part) % _ALIGNMENT))]
    return list(filter(len, padded))


def unbundle(body: memoryview) -> Bundle:
    """Split a bundle into views of `body`."""
    (count,) = struct.unpack_from("<Q", body)
    end = 8 * (count + 1)
    parts = []
    for size in struct.unpack_from(f"<{count}Q", body, 8):
        start = end + -end % _ALIGNMENT
        end = start + size
        parts.append(body[start:end])
    return Bundle(parts[0], parts[1:])
