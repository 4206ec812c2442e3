"""Finds out which library each of this process's native threads belongs to. Linux only.

Most native threads have no name of their own. But each was started to run a function, and that
function's address is in the memory map of one library. This module digs the address out of glibc's
record of the thread.
"""

from __future__ import annotations

import ctypes
import os
from bisect import bisect
from contextlib import suppress
from time import monotonic, sleep
from typing import NamedTuple

from remoteobj._system import proc
from remoteobj._system.threads import other_thread_ids

# The number of the system call `get_robust_list` on each machine.
_GET_ROBUST_LIST = {"x86_64": 274, "aarch64": 100, "riscv64": 100, "ppc64le": 299, "s390x": 305}
_RECORD_WORDS = 128  # Enough of glibc's record of a thread to include the thread's function.
# An idle pool spins before it sleeps, and it may have far more threads than there are cores.
_SPIN_SECONDS = 5.0
_POLL_SECONDS = 0.002


class NativeThread(NamedTuple):
    id: int
    name: str  # Empty if the thread only has the name of the process.
    library: str  # The file whose code it was started to run. Empty if it is busy, or unknown.
    arguments: list[int]  # The arguments of the system call in which it waits.

    def __str__(self) -> str:
        text = f"native thread {self.id}"
        if self.name:
            text += f" {self.name}"
        if self.library:
            text += f" of {self.library}"
        return text


def survey() -> list[NativeThread]:
    """Describe all threads but the main thread. Running threads get some time to fall asleep."""
    waits = _wait_until_asleep()
    if not waits:
        return []
    maps = proc.maps()
    process_name = _read(os.getpid(), "comm")
    threads = []
    for thread_id, numbers in sorted(waits.items()):
        name = _read(thread_id, "comm")
        if not name:  # The thread has ended.
            continue
        is_asleep = bool(numbers)
        thread = NativeThread(
            id=thread_id,
            name="" if name == process_name else name.strip(),
            library=_library_of(thread_id, maps) if is_asleep else "",
            arguments=numbers[:-2],
        )
        threads.append(thread)
    return threads


def _wait_until_asleep() -> dict[int, list[int]]:
    """For each thread's id, what /proc says of the system call in which the thread sleeps.

    That is a list of the call's arguments, followed by two registers. The list is empty if the
    thread is still running after `_SPIN_SECONDS`.
    """
    deadline = monotonic() + _SPIN_SECONDS
    waits: dict[int, list[int]] = {}
    while True:
        pending = other_thread_ids() - waits.keys()
        if not pending:
            return waits
        for thread_id in pending:
            words = _read(thread_id, "syscall").split()  # The first is the number of the call.
            if words != ["running"] or monotonic() > deadline:
                waits[thread_id] = [int(word, 16) for word in words[1:]]
        if pending - waits.keys():
            sleep(_POLL_SECONDS)


def _read(thread_id: int, entry: str) -> str:
    """The text of one of a thread's files in /proc. It is empty if that cannot be read."""
    with suppress(OSError), open(f"/proc/self/task/{thread_id}/{entry}", errors="replace") as file:
        return file.read()
    return ""


def _library_of(thread_id: int, maps: list[proc.Map]) -> str:
    """The name of the file that has the function which the thread was started to run.

    In glibc's record of the thread, that function is the first address of code after the list of
    robust mutexes. The next word is the function's argument.
    """
    words = _read_words(_robust_list_address(thread_id), _RECORD_WORDS)
    for function, argument in zip(words, words[1:]):
        found = _map_at(function, maps)
        if found is None or not found.is_code():
            continue
        if "/libstdc++" in found.name:
            found = _map_of_cpp_class(argument, maps)
        return os.path.basename(found.name) if found else ""
    return ""


def _map_of_cpp_class(instance: int, maps: list[proc.Map]) -> proc.Map | None:
    """Where the class of a C++ object is. The object's first word points to its virtual table.

    Every `std::thread` starts in libstdc++, and runs an object whose class is the real library's.
    """
    words = _read_words(instance, 1)
    if not words:
        return None
    return _map_at(words[0], maps)


def _robust_list_address(thread_id: int) -> int:
    """An address within glibc's record of the thread, which the kernel knows. 0 if it fails."""
    syscall_number = _GET_ROBUST_LIST.get(os.uname().machine)
    if syscall_number is None:
        return 0
    address = ctypes.c_size_t()
    size = ctypes.c_size_t()
    ctypes.CDLL(None).syscall(syscall_number, thread_id, ctypes.byref(address), ctypes.byref(size))
    return address.value


def _read_words(address: int, count: int) -> list[int]:
    """Read `count` words of the size of a pointer. The list is empty unless all can be read."""
    size = count * ctypes.sizeof(ctypes.c_size_t)
    data = proc.read_memory(address, size)
    if len(data) != size:
        return []
    return memoryview(data).cast("P").tolist()


def _map_at(address: int, maps: list[proc.Map]) -> proc.Map | None:
    """The map that contains `address`. `maps` must be in the order of their addresses."""
    # A map is a tuple that begins with its start, so this counts those that start at or before it.
    count = bisect(maps, (address + 1,))
    if count == 0:
        return None
    candidate = maps[count - 1]
    return candidate if address < candidate.end else None
