"""What a process holds, beyond its memory, that a fork would share or lose. Linux only."""

from __future__ import annotations

import gc
import os
import socket
import stat
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from io import FileIO
from time import monotonic, sleep
from types import FunctionType, ModuleType
from typing import NamedTuple

_STATELESS_DEVICES = "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty"


class OpenFile(NamedTuple):
    fd: int
    name: str
    inode: int
    is_on_disk: bool

    def has_shared_state(self) -> bool:
        """Whether it is a socket, a pipe or the like, whose other end two readers would confuse."""
        return not self.is_on_disk and self.name not in _STATELESS_DEVICES


def open_files() -> set[OpenFile]:
    files = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # That of the listing itself.
            name, status = os.readlink(f"/proc/self/fd/{fd}"), os.fstat(fd)
            is_on_disk = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
            files.add(OpenFile(fd, name, status.st_ino, is_on_disk and _is_path(name)))
    return files


def _is_path(name: str) -> bool:
    return name.startswith("/") and not name.startswith("/memfd:")


def is_nameless(shared_map: str) -> bool:
    """Whether it is neither of a file nor one of ours."""
    return "/dev/zero" in shared_map or "/memfd:" in shared_map.replace("/memfd:remoteobj", "")


def shared_maps() -> set[str]:
    with open("/proc/self/maps") as maps:
        return {line for line in maps if " rw-s " in line}


def other_threads(ignored: threading.Thread | None = None) -> list[str]:
    """The names of the threads that a fork would lose, with their locks held."""
    ours = threading.main_thread(), ignored
    if names := [each.name for each in threading.enumerate() if each not in ours]:
        return names

    def native() -> set[str]:
        known = os.getpid(), ignored and ignored.native_id
        return set(os.listdir("/proc/self/task")) - set(map(str, known))

    if native():  # Some pools, such as OpenBLAS's, stop themselves for a fork. See which are left.
        if not (pid := os.fork()):
            os._exit(0)
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
        give_up = monotonic() + 0.05  # One that has been joined is listed a little longer.
        while native() and monotonic() < give_up:
            sleep(0.001)
    return [f"native thread {task}" for task in sorted(native())]


def descriptors_of(root: object, among: Collection[int]) -> set[int]:
    """Those that a socket, file or `Connection` has which `root` holds, however indirectly."""
    connection = getattr(sys.modules.get("multiprocessing.connection"), "Connection", FileIO)
    found, seen, level = set(), set[int](), [root]
    while level:
        new = {id(each): each for each in level if id(each) not in seen and gc.is_tracked(each)}
        seen.update(new)
        level = []
        for each in new.values():
            if issubclass(kind := type(each), (socket.socket, FileIO, connection)):
                with suppress(OSError, ValueError):
                    found.add(each.fileno())  # type: ignore[attr-defined]
            elif kind is FunctionType:
                level += each.__closure__ or ()  # type: ignore[attr-defined]
            elif not issubclass(kind, (type, ModuleType)) and not _is_plumbing(kind):
                level += gc.get_referents(each)
    return found.intersection(among)


def _is_plumbing(kind: type) -> bool:
    """These lead to everything else in the process."""
    return kind.__name__ == "frame" or kind.__module__ in ("logging", "remoteobj._host.host")
