"""A worker's side of snapshots and clones: forking itself into a new worker. Linux only.

    caller ── expect(ticket, pipes) ──────────────────────────> supervisor
    caller ── copy(ticket) ──> worker ── forks twice ──> copy ── adopt(ticket) ──┘ <── pipes

The process in between exits at once, which makes the copy a child of the supervisor. From then on
it is a worker like any other, and owes nothing to its source.
"""

from __future__ import annotations

import io
import os
import random
import select
import socket
from contextlib import suppress
from functools import partial
from typing import NoReturn

from remoteobj._backends.posix import control, disk_files, orphans, resources
from remoteobj._backends.posix.resources import OpenFile
from remoteobj._host.host import Host, Interrupted
from remoteobj._wire.system import after_fork, pipe

_SHARING = "the copies would share that, and change each other's state"
_REMEDY_BY_THREAD = {
    "native thread": "For torch's or OpenMP's, pass "
    'backend=ProcessBackend(environ={"OMP_NUM_THREADS": "1"})',
    "tqdm_monitor": "Set tqdm.tqdm.monitor_interval = 0 in the factory, before any bar",
    "asyncio_": "In place of asyncio.to_thread, use an executor that you shut down",
}


class Copied(Interrupted):
    """Takes a new copy out of its source's command."""

    def __init__(self, address: control.Address, is_snapshot: bool) -> None:
        self.address, self.is_snapshot = address, is_snapshot


class Copier:
    """Made before the object is. The descriptors that are open then are not the object's own."""

    def __init__(self, host: Host, adoptions: int, group: control.GroupInfo) -> None:
        self.is_snapshot = False  # Then nothing has run since it was last checked.
        self.own_fds: set[int] = set()  # The worker's, which change from copy to copy.
        self._host, self._adoptions = host, socket.socket(fileno=adoptions)
        self._fixed_fds = {0, 1, 2, adoptions, *group.fds()}
        self._own_inodes = {os.fstat(fd).st_ino for fd in (group.transfer, group.memory)}
        self._inherited, self._inherited_maps = resources.open_files(), resources.shared_maps()
        self._files: set[OpenFile] = set()  # The object's, as last checked.
        self._locks: list[disk_files.Lock] = []  # On those.
        self._buffers = disk_files.Buffers()
        self._family: _Family | None = None

    def copy(self, ticket: int, index: int, is_snapshot: bool) -> int:
        """Return the copy's pid. In the copy, raise `Copied`."""
        if not self.is_snapshot:
            self._files = self._files_of_object()
            self._locks = disk_files.locks_on(self._files)
            self._check()
            self._buffers.flush(self._files)
        self._family = family = self._family or _Family()
        streams = random.getstate()  # Python reseeds it in a fork.
        reader, writer = pipe()
        with reader, writer:
            try:
                family.is_copying = True
                if not (middle := os.fork()):
                    address = self._become_copy(ticket, index, writer)
                    random.setstate(streams)
                    raise Copied(address, is_snapshot)
            finally:
                family.is_copying = False
            writer.close()
            answer = reader.read(4096).decode()
        self._host.after_reply.append(partial(_reap, middle))  # A large process is slow to exit.
        if not answer.isdigit():
            raise RuntimeError(f"the worker could not be copied: {answer or 'the copy was killed'}")
        return int(answer)

    def is_last(self) -> bool:
        """Leave the family of copies, and return whether the object is now this one's to close."""
        return self._family is None or self._family.leave()

    def flush(self) -> None:
        self._buffers.flush(self._files_of_object())

    def _files_of_object(self) -> set[OpenFile]:
        ours = self._fixed_fds | self.own_fds
        ours.update(self._family.fds if self._family else ())
        ours.update(self._host.descriptors())
        files = resources.open_files()
        return {f for f in files if f.fd not in ours and f.inode not in self._own_inodes}

    def _check(self) -> None:
        if children := orphans.children():
            _refuse(f"child processes (pids {children})", "Keep the whole game in one process")
        shared = {file for file in self._files if file.has_shared_state()}
        # A fork of the caller has all the caller's, most of which are nothing to do with it.
        if inherited := {file.fd for file in shared & self._inherited}:
            unused = inherited - resources.descriptors_of(self._host.obj, inherited)
            shared = {file for file in shared if file.fd not in unused}
        if shared:
            names = ", ".join(sorted({file.name for file in shared}))
            _refuse(f"sockets, pipes or devices open ({names})", "Close them first")
        if any(map(resources.is_nameless, resources.shared_maps() - self._inherited_maps)):
            _refuse("anonymous shared memory", "Map it with flags=mmap.MAP_PRIVATE")
        if threads := resources.other_threads():
            names = ", ".join(threads)
            remedies = (remedy for kind, remedy in _REMEDY_BY_THREAD.items() if kind in names)
            finding = f"other threads ({names})"
            _refuse(finding, next(remedies, "Stop them first"), "a copy would lack them")
        if locked := sorted({lock.file.name for lock in self._locks if lock.is_exclusive}):
            finding = f"an exclusive lock on {', '.join(locked)}"
            remedy = "Release it first, as by committing a database's transaction"
            _refuse(finding, remedy, "a copy would write as if it had that too")

    def _become_copy(self, ticket: int, index: int, ready: io.FileIO) -> control.Address:
        try:
            if os.fork():
                os._exit(0)
            os.setpgid(0, 0)
            disk_files.make_own(self._files, self._locks)
            ours, theirs = control.socket_pair()
            with ours:
                with theirs:
                    request = control.ADOPTION.pack(ticket, os.getpid())
                    socket.send_fds(self._adoptions, [request], [theirs.fileno()])
                _, pipes, _, _ = socket.recv_fds(ours, 1, 2)
            if len(pipes) != 2:
                raise OSError("its supervisor is gone, or there are too many open files")
            self._host.become_copy()
            ready.write(b"%d" % os.getpid())
            return control.Address(index, ticket, *pipes)
        except BaseException as error:
            try:
                self.is_last()
                ready.write(str(error).encode()[:4000])
            finally:
                os._exit(1)


class _Family:
    """An object's copies. All hold one pipe open, so the last can tell, even if some were killed.

    Two that leave together may both find it deserted, so the pipe holds one byte for one to take.
    """

    def __init__(self) -> None:
        self._reader, self._writer = pipe()
        self._writer.write(b"!")
        self.fds = self._reader.fileno(), self._writer.fileno()
        self.is_copying = self._is_last = False
        after_fork(self._leave_to_parent)

    def _leave_to_parent(self) -> None:
        if not self.is_copying:  # The object's own forks are no copies.
            self._writer.close()

    def leave(self) -> bool:
        if not self._writer.closed:
            self._writer.close()
            hangup = select.poll()
            hangup.register(self._reader, select.POLLHUP)
            self._is_last = bool(hangup.poll(0) and self._reader.read(1))
        return self._is_last


def _reap(pid: int) -> None:
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)


def _refuse(finding: str, remedy: str, harm: str = _SHARING) -> NoReturn:
    raise RuntimeError(
        f"cannot copy a worker that has {finding}: {harm}. {remedy}, or replay the seed and the "
        "actions in another env instead"
    )
