"""Pickling an array over mapped memory, such as a `np.memmap`, so that a worker maps it too.

On Linux the worker inherits a descriptor, which serves for any file or `SharedMemory`, even one
that is removed later. Elsewhere it opens a `np.memmap`'s file by its name.
"""

from __future__ import annotations

import mmap
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from remoteobj._wire.arrays import is_array, owner_of

Inherit = Callable[[int], int]  # Returns the number by which workers have a descriptor.

_ACCESS_BY_MODE = {"r": mmap.ACCESS_READ, "c": mmap.ACCESS_COPY}
_COMPARED_AT_ONCE = 2**24


class Region(NamedTuple):
    """A mapped part of a file."""

    file: int | str  # An inherited descriptor, or a path.
    offset: int
    length: int
    access: int
    address: int  # In the caller.
    host: str = ""  # For a path: the caller's machine, and the file's inode there.
    inode: int = 0


class SystemMap(NamedTuple):
    """A line of /proc/self/maps."""

    start: int
    end: int
    permissions: str
    offset: int
    inode: int
    path: str


def refusal(what: str) -> pickle.PicklingError:
    return pickle.PicklingError(
        f"it holds {what}. Workers cannot share that, and a copy would miss later writes. Open the "
        "memory inside the factory, or pass a copy() if a copy will do"
    )


def system_map(address: int) -> SystemMap | None:
    """`None` on a system that does not tell."""
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            span, permissions, offset, _, inode, *path = line.rstrip("\n").split(None, 5)
            start, end = (int(each, 16) for each in span.split("-"))
            if start <= address < end:
                return SystemMap(
                    start, end, permissions, int(offset, 16), int(inode), "".join(path)
                )
    return None


def reduce_array(array: Any, inherit: Inherit | None) -> Any:
    """`None` if the memory turns out to be this process's alone."""
    numpy = sys.modules["numpy"]
    mapped = system_map(array.ctypes.data)
    if not array.size or (mapped and not mapped.inode):
        return None
    if type(array) not in (numpy.ndarray, numpy.memmap, numpy.recarray, numpy.matrix):
        raise refusal(f"a {type(array).__name__} over shared memory")
    region = _region_of(array, mapped, inherit)
    layout = array.shape, array.dtype, array.ctypes.data - region.address, array.strides
    names = ("filename", "offset", "mode") if type(array) is numpy.memmap else ()
    attributes = {name: getattr(array, name) for name in names}
    return _rebuild_array, (region, type(array), layout, array.flags.writeable, attributes)


def reduce_tensor(tensor: Any, inherit: Inherit | None) -> Any:
    """For a tensor whose memory is not torch's own, as after `torch.from_numpy`."""
    mapped = system_map(tensor.data_ptr())
    if not tensor.numel() or not mapped or not mapped.inode:
        return None
    region = _inherited_region(mapped, inherit) if mapped.permissions.endswith("s") else None
    if region is None or type(tensor) is not sys.modules["torch"].Tensor:
        raise refusal("a tensor over mapped memory")
    layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.requires_grad
    return _rebuild_tensor, (region, tensor.data_ptr() - region.address, *layout)


def _region_of(array: Any, mapped: SystemMap | None, inherit: Inherit | None) -> Region:
    region = _inherited_region(mapped, inherit) if mapped else None
    owner = owner_of(array)
    if type(owner) is mmap.mmap:
        address = sys.modules["numpy"].frombuffer(owner, "u1").ctypes.data
        if region:  # The system may have split the map, or joined it with a neighbour.
            offset = region.offset + address - region.address
            region = region._replace(offset=offset, length=len(owner), address=address)
        else:
            region = _named_region(array, address, mapped)
    if region is None:
        raise refusal("an array over shared memory that has no file which the workers can open")
    if region.access == mmap.ACCESS_COPY and _differs_from_file(owner, region):
        raise refusal('a copy-on-write array (mode "c") that has been written to')
    return region


def _inherited_region(mapped: SystemMap, inherit: Inherit | None) -> Region | None:
    if inherit is None:
        return None
    is_writable = "w" in mapped.permissions
    if not is_writable:
        access = mmap.ACCESS_READ
    elif mapped.permissions.endswith("s"):
        access = mmap.ACCESS_WRITE
    else:
        access = mmap.ACCESS_COPY
    # Python's `mmap` keeps a descriptor open, so even a file without a name is found.
    for name in os.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{name}"
        try:
            if os.readlink(link) != mapped.path or os.stat(link).st_ino != mapped.inode:
                continue
            if access == mmap.ACCESS_WRITE and not os.lstat(link).st_mode & 0o200:
                continue  # The link's mode says that this descriptor is only for reading.
            length = min(mapped.end - mapped.start, os.stat(link).st_size - mapped.offset)
        except OSError:
            continue
        return Region(inherit(int(name)), mapped.offset, length, access, mapped.start)
    return None


def _named_region(array: Any, address: int, mapped: SystemMap | None) -> Region | None:
    while is_array(array.base, or_subclass=True):
        array = array.base
    path = getattr(array, "filename", None)
    if path is None or not os.path.exists(path):
        return None
    if mapped and mapped.path.endswith(" (deleted)"):  # Another file has taken its name.
        return None
    offset = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
    access = _ACCESS_BY_MODE.get(array.mode, mmap.ACCESS_WRITE)
    identity = _host(), os.stat(path).st_ino
    return Region(os.fspath(path), offset, len(array.base), access, address, *identity)


def _differs_from_file(memory: Any, region: Region) -> bool:
    with _map(region) as original:
        starts = range(0, region.length, _COMPARED_AT_ONCE)
        parts = (slice(start, start + _COMPARED_AT_ONCE) for start in starts)
        return type(memory) is not mmap.mmap or any(memory[at] != original[at] for at in parts)


def _host() -> str:
    import socket  # Here, because most workers start without it.

    return socket.gethostname()


def _map(region: Region) -> mmap.mmap:
    if isinstance(region.file, int):
        return mmap.mmap(region.file, region.length, access=region.access, offset=region.offset)
    is_local = region.host == _host()
    is_written = region.access == mmap.ACCESS_WRITE
    if is_written and not is_local:
        raise refusal(f"a writable map of {region.file}, and this worker is on another machine")
    with open(region.file, "r+b" if is_written else "rb") as file:
        if is_local and os.fstat(file.fileno()).st_ino != region.inode:
            raise refusal(f"a map of {region.file}, which another file has replaced")
        return mmap.mmap(file.fileno(), region.length, access=region.access, offset=region.offset)


def _rebuild_array(
    region: Region, cls: type, layout: Any, is_writable: bool, attributes: dict[str, Any]
) -> Any:
    import numpy

    shape, dtype, offset, strides = layout
    memory = _map(region)
    array: Any = numpy.ndarray.__new__(cls, shape, dtype, memory, offset, strides)
    if cls is numpy.memmap:
        vars(array).update(attributes, _mmap=memory)
    if not is_writable:
        array.flags.writeable = False
    return array


def _rebuild_tensor(
    region: Region, offset: int, dtype: Any, shape: Any, strides: Any, requires_grad: bool
) -> Any:
    torch: Any = __import__("torch")
    flat = torch.frombuffer(_map(region), dtype=torch.uint8, offset=offset)
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    return tensor.set_(flat.untyped_storage(), 0, shape, strides).requires_grad_(requires_grad)
