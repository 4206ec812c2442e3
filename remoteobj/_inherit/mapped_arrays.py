"""Pickling an array over mapped memory, such as a `np.memmap`, so that a worker maps it too.

The caller finds the `Region` of a file that the array uses, and sends that with the array's layout.
On Linux the worker inherits a descriptor, which serves for any file or `SharedMemory`, even one
that is removed later. Elsewhere the worker opens a `np.memmap`'s file by its name. Memory that can
be reached in neither way is refused, because a copy would silently miss later writes.
"""

from __future__ import annotations

import mmap
import os
import pickle
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from remoteobj._wire.arrays import attach_map, is_array, owner_of
from remoteobj._wire.tensors import tensor_over

# Arranges for the workers to inherit a descriptor, and returns the number that it will have there.
Inherit = Callable[[int], int]

_ACCESS_BY_MODE = {"r": mmap.ACCESS_READ, "c": mmap.ACCESS_COPY}  # Other modes of a memmap write.
_MEMMAP_ATTRIBUTES = ("filename", "offset", "mode")
_BYTES_COMPARED_AT_ONCE = 2**24


class Region(NamedTuple):
    """A mapped range of a file, described so that a worker can map it too."""

    file: int | str  # An inherited descriptor, or a path.
    offset: int
    length: int
    access: int  # One of the `ACCESS_` constants of `mmap`.
    address: int  # Where the range is in the caller's memory.
    # Only for a path: the caller's machine, and the file's inode there.
    host: str = ""
    inode: int = 0


class Layout(NamedTuple):
    """Where the elements of an array or a tensor are in its `Region`."""

    shape: tuple[int, ...]
    dtype: Any
    offset: int  # In bytes.
    strides: tuple[int, ...]  # In bytes for an array, and in elements for a tensor.


class SystemMap(NamedTuple):
    """A line of /proc/self/maps."""

    start: int
    end: int
    permissions: str
    offset: int
    inode: int  # It is 0 for memory that has no file.
    path: str

    @property
    def is_shared(self) -> bool:
        return self.permissions.endswith("s")

    @property
    def access(self) -> int:
        """The `access` with which `mmap` would make such a map."""
        if "w" not in self.permissions:
            return mmap.ACCESS_READ
        return mmap.ACCESS_WRITE if self.is_shared else mmap.ACCESS_COPY


def refusal(what: str) -> pickle.PicklingError:
    """Return the error for a factory that holds memory which cannot be shared."""
    return pickle.PicklingError(
        f"it holds {what}. Workers cannot share that, and a copy would miss later writes. Open the "
        "memory inside the factory, or pass a copy() if a copy will do"
    )


# In the caller


def reduce_array(array: Any, inherit: Inherit | None) -> Any:
    """Reduce an array to its place in a file. Return `None` if its memory is private after all."""
    numpy = sys.modules["numpy"]
    mapped = _system_map(array.ctypes.data)
    if not array.size or (mapped and not mapped.inode):
        return None
    cls = type(array)
    if cls not in (numpy.ndarray, numpy.memmap, numpy.recarray, numpy.matrix):
        raise refusal(f"a {cls.__name__} over shared memory")
    region = _region_of(array, mapped, inherit)
    layout = Layout(array.shape, array.dtype, array.ctypes.data - region.address, array.strides)
    attributes = {}
    if cls is numpy.memmap:
        attributes = {name: getattr(array, name) for name in _MEMMAP_ATTRIBUTES}
    return _rebuild_array, (region, cls, layout, array.flags.writeable, attributes)


def reduce_tensor(tensor: Any, inherit: Inherit | None) -> Any:
    """Do as `reduce_array`, for a tensor whose memory is not torch's own, as after `from_numpy`."""
    mapped = _system_map(tensor.data_ptr())
    if not tensor.numel() or not mapped or not mapped.inode:
        return None
    region = _inherited_region(mapped, inherit) if mapped.is_shared else None
    if region is None or type(tensor) is not sys.modules["torch"].Tensor:
        raise refusal("a tensor over mapped memory")
    offset = tensor.data_ptr() - region.address
    layout = Layout(tuple(tensor.shape), tensor.dtype, offset, tensor.stride())
    return _rebuild_tensor, (region, layout, tensor.requires_grad)


def _system_map(address: int) -> SystemMap | None:
    """Return the map that contains an address, or `None` on a system that does not tell."""
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            span, permissions, offset, _, inode, *rest = line.rstrip("\n").split(None, 5)
            start, end = (int(each, 16) for each in span.split("-"))
            if start <= address < end:
                path = rest[0] if rest else ""
                return SystemMap(start, end, permissions, int(offset, 16), int(inode), path)
    return None


def _region_of(array: Any, mapped: SystemMap | None, inherit: Inherit | None) -> Region:
    """Find the region of an array: by a descriptor if possible, or else by its file's name."""
    region = _inherited_region(mapped, inherit) if mapped else None
    owner = owner_of(array)
    if type(owner) is mmap.mmap:
        address = sys.modules["numpy"].frombuffer(owner, "u1").ctypes.data
        if region:
            # The system may have split its map, or joined it with a neighbour. The `mmap` object
            # knows the true extent.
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
    """Find an open descriptor of a mapped file, and have the workers inherit it.

    Python's `mmap` keeps a descriptor open, so even a file without a name is found.
    """
    if inherit is None:
        return None
    for fd in os.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{fd}"
        try:
            if os.readlink(link) != mapped.path or os.stat(link).st_ino != mapped.inode:
                continue
            # The mode of the link itself says whether the descriptor is open for writing.
            if mapped.access == mmap.ACCESS_WRITE and not os.lstat(link).st_mode & stat.S_IWUSR:
                continue
            length = min(mapped.end - mapped.start, os.stat(link).st_size - mapped.offset)
        except OSError:
            continue
        inherited_fd = inherit(int(fd))
        return Region(inherited_fd, mapped.offset, length, mapped.access, mapped.start)
    return None


def _named_region(array: Any, address: int, mapped: SystemMap | None) -> Region | None:
    """Describe a `np.memmap`, or a slice of one, by the name of its file."""
    while is_array(array.base, or_subclass=True):
        array = array.base
    path = getattr(array, "filename", None)
    if path is None or not os.path.exists(path):
        return None
    if mapped and mapped.path.endswith(" (deleted)"):  # Another file has taken the name.
        return None
    return Region(
        file=os.fspath(path),
        offset=array.offset - array.offset % mmap.ALLOCATIONGRANULARITY,
        length=len(array.base),
        access=_ACCESS_BY_MODE.get(array.mode, mmap.ACCESS_WRITE),
        address=address,
        host=_host_name(),
        inode=os.stat(path).st_ino,
    )


def _differs_from_file(memory: Any, region: Region) -> bool:
    """Whether a copy-on-write map has been written to, or cannot be compared with its file."""
    with _map(region) as original:
        if type(memory) is not mmap.mmap:
            return True
        for start in range(0, region.length, _BYTES_COMPARED_AT_ONCE):
            end = start + _BYTES_COMPARED_AT_ONCE
            if memory[start:end] != original[start:end]:
                return True
    return False


def _host_name() -> str:
    import socket  # Here, because most workers start without it.

    return socket.gethostname()


# In the worker


def _map(region: Region) -> mmap.mmap:
    """Map a region in this process. Refuse if its path no longer leads to the caller's memory."""
    if isinstance(region.file, int):
        return mmap.mmap(region.file, region.length, access=region.access, offset=region.offset)
    is_local = region.host == _host_name()
    is_writable = region.access == mmap.ACCESS_WRITE
    if is_writable and not is_local:
        raise refusal(f"a writable map of {region.file}, and this worker is on another machine")
    with open(region.file, "r+b" if is_writable else "rb") as file:
        if is_local and os.fstat(file.fileno()).st_ino != region.inode:
            raise refusal(f"a map of {region.file}, which another file has replaced")
        return mmap.mmap(file.fileno(), region.length, access=region.access, offset=region.offset)


def _rebuild_array(
    region: Region, cls: type, layout: Layout, is_writable: bool, attributes: dict[str, Any]
) -> Any:
    import numpy

    memory = _map(region)
    array: Any = numpy.ndarray.__new__(
        cls, layout.shape, layout.dtype, memory, layout.offset, layout.strides
    )
    if cls is numpy.memmap:
        vars(array).update(attributes)
        attach_map(array, memory)
    if not is_writable:
        array.flags.writeable = False
    return array


def _rebuild_tensor(region: Region, layout: Layout, requires_grad: bool) -> Any:
    torch: Any = __import__("torch")
    flat = torch.frombuffer(_map(region), dtype=torch.uint8, offset=layout.offset)
    return tensor_over(flat, layout.dtype, layout.shape, layout.strides, requires_grad)
