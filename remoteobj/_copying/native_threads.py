"""Finds out whose a thread is. Most have no name, but each was started on a library's code."""

from __future__ import annotations

import ctypes
import os
from bisect import bisect
from contextlib import suppress
from time import monotonic, sleep
from typing import NamedTuple

from remoteobj._system import proc, threads

_GET_ROBUST_LIST = {"x86_64": 274, "aarch64": 100, "riscv64": 100, "ppc64le": 299, "s390x": 305}
_RECORD_WORDS = 128  # Enough to pass glibc's note of a thread's function.
_SPIN_SECONDS = (
    5.0  # An idle pool spins before it sleeps, and may have far more threads than cores.
)


class NativeThread(NamedTuple):
    id: int
    name: str  # Empty if it has only the process's.
    library: str  # The file whose code it was started to run. Empty if it is busy.
    arguments: list[int]  # Of the system call that it waits in.

    def __str__(self) -> str:
        name = f" {self.name}" if self.name else ""
        return f"native thread {self.id}{name}" + (f" of {self.library}" if self.library else "")


def survey(seconds: float = _SPIN_SECONDS) -> list[NativeThread]:
    """All but the main one. Those that are running get some time to fall asleep."""
    give_up, calls = monotonic() + seconds, dict[int, list[int]]()
    while ids := threads.other_thread_ids() - calls.keys():
        for thread in ids:
            words = _read(thread, "syscall").split()
            if words != ["running"] or monotonic() > give_up:
                calls[thread] = [int(word, 16) for word in words[1:]]
        if not ids <= calls.keys():
            sleep(0.002)
    maps, usual_name = proc.maps() if calls else [], _read(os.getpid(), "comm")
    found = []
    for thread, call in sorted(calls.items()):  # Its last two numbers are registers.
        if name := _read(thread, "comm"):  # Or it has ended.
            library = _library_of(thread, maps) if call else ""
            own_name = "" if name == usual_name else name.strip()
            found.append(NativeThread(thread, own_name, library, call[:-2]))
    return found


def _read(thread: int, entry: str) -> str:
    with suppress(OSError), open(f"/proc/self/task/{thread}/{entry}", errors="replace") as file:
        return file.read()
    return ""


def _library_of(thread: int, maps: list[proc.Map]) -> str:
    """The kernel knows a place in glibc's record of each thread. The first address of code after
    that is the thread's function, and the next word is its argument."""
    place, size = ctypes.c_size_t(), ctypes.c_size_t()
    if call := _GET_ROBUST_LIST.get(os.uname().machine):
        ctypes.CDLL(None).syscall(call, thread, ctypes.byref(place), ctypes.byref(size))
    words = _words(place.value, _RECORD_WORDS)
    for number, word in enumerate(words[:-1]):
        if (found := _map_at(word, maps)) and "x" in found.modes:
            if "/libstdc++" in found.name:  # That runs an object, whose class is the library's.
                found = _map_at(sum(_words(words[number + 1], 1)), maps)
            return os.path.basename(found.name) if found else ""
    return ""


def _words(address: int, count: int) -> list[int]:
    data = proc.read_memory(address, size := count * ctypes.sizeof(ctypes.c_size_t))
    return memoryview(data).cast("P").tolist() if len(data) == size else []


def _map_at(address: int, maps: list[proc.Map]) -> proc.Map | None:
    before = bisect(maps, (address + 1,))
    return maps[before - 1] if before and address < maps[before - 1].end else None
