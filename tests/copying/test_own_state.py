"""What a fork would share or lose without a word: nameless files, locks, timers and tasks."""

import _ctypes
import asyncio
import ctypes
import fcntl
import mmap
import multiprocessing
import os
import resource
import signal
import sqlite3
import struct
import tempfile
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest

from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, register_at_copy
from tests.support.envs import Echo
from tests.support.objects import append_line
from tests.support.processes import descendants, eventually


class InFile:
    def __init__(self):
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.file.truncate(2**36)  # Too large to copy, but for its holes.

    def put(self, number):
        self.file.seek(2**35)
        self.file.write(bytes([number]))

    def get(self):
        self.file.seek(2**35)
        return self.file.read(1)[0]


class InMap:
    """It writes to a map, and reads from the file that is behind that."""

    def __init__(self):
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.file.truncate(3 * mmap.PAGESIZE)
        self.memory = mmap.mmap(self.file.fileno(), 9, offset=mmap.PAGESIZE)

    def put(self, number):
        self.memory[0] = number

    def get(self):
        return os.pread(self.file.fileno(), 1, mmap.PAGESIZE)[0]


class InMemfd(InMap):
    def __init__(self):
        self.file = open(new_memfd(), "r+b", buffering=0)  # noqa: SIM115
        self.file.truncate(3 * mmap.PAGESIZE)
        self.memory = mmap.mmap(self.file.fileno(), 9, offset=mmap.PAGESIZE)


def new_memfd():
    return ctypes.CDLL(None).memfd_create(b"state", 2)  # It allows seals.


class InUnlinkedMemory:
    def __init__(self):
        self.memory = SharedMemory(create=True, size=9)
        self.memory.unlink()

    def put(self, number):
        self.memory.buf[0] = number

    def get(self):
        return self.memory.buf[0]


class InSemaphore:
    """A map with no descriptor."""

    def __init__(self):
        self.semaphore = multiprocessing.get_context("fork").Semaphore(0)

    def put(self, number):
        while self.get() < number:
            self.semaphore.release()

    def get(self):
        return self.semaphore.get_value()


class InTemporaryTable:
    def __init__(self):
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        self.db.executescript("pragma temp.cache_size=5; create temp table t (v, pad)")
        self.db.executemany("insert into t values (0, ?)", [("x" * 1000,)] * 200)

    def put(self, number):
        self.db.execute("update t set v = ?", [number])

    def get(self):
        ((number,),) = self.db.execute("select distinct v from t")
        return number


@pytest.mark.matrix
@pytest.mark.parametrize(
    "kind", [InMemfd, InFile, InMap, InUnlinkedMemory, InSemaphore, InTemporaryTable]
)
def test_each_copy_has_its_own_nameless_state(closing, kind):
    def build():
        (env := Echo()).value = kind()
        env.value.put(1)
        return env

    batch = closing(AsyncBatch([build] * 2))
    snapshot = batch[0].snapshot()
    batch.call("value.put", 2)
    for _ in range(2):
        batch.restore(snapshot)
        batch[0].call("value.put", 3)
        assert batch.call("value.get") == [3, 1]
    batch[1].restore(batch[0].snapshot())
    batch[1].call("value.put", 4)
    assert batch.call("value.get") == [3, 4]


def test_a_library_that_was_loaded_from_a_memfd_is_copied():
    """NetHack loads a private copy of its game in this way."""

    def load():
        fd = new_memfd()
        os.write(fd, Path(_ctypes.__file__).read_bytes())
        return fd, ctypes.CDLL(f"/proc/self/fd/{fd}")

    def is_whole(loaded):
        fd, library = loaded
        return hasattr(library, "PyInit__ctypes") and os.pread(fd, 4, 0) == b"\x7fELF"

    with ChildProxy(load) as source, source.clone() as first, first.clone() as second:
        assert second.apply_sync(is_whole)


@pytest.mark.parametrize("seal", [4, 8], ids=["no growing", "no writing"])
def test_a_memfd_keeps_its_seals(seal):
    add_seals, get_seals = 1033, 1034
    with ChildProxy(new_memfd) as source:
        source.apply_sync(fcntl.fcntl, add_seals, seal)
        with source.clone() as clone:
            assert clone.apply_sync(fcntl.fcntl, get_seals) == seal


def test_a_temporary_file_from_a_forked_caller_is_the_objects_too():
    (state := InFile()).put(1)
    with (
        state.file,
        ChildProxy(lambda: state, backend=ProcessBackend(start="fork")) as source,
        source.clone() as clone,
    ):
        clone.call_sync("put", 2)
        assert (clone.call_sync("get"), source.call_sync("get")) == (2, 1)


@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_a_value_from_the_caller_stays_shared(start):
    value = multiprocessing.RawValue("i", 0)
    with (
        ChildProxy(lambda: value, backend=ProcessBackend(start=start)) as source,
        source.clone() as clone,
    ):
        clone.set_sync("value", 7)
        assert value.value == 7


def test_no_room_for_a_copy_of_a_file_harms_nothing():
    with ChildProxy(InFile) as source:
        source.call_sync("put", 1)
        source.call_sync("file.flush")
        source.apply_sync(lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, -1)))
        before = descendants()
        with pytest.raises(RuntimeError, match="could not be copied.*too large"):
            source.clone()
        assert source.call_sync("get") == 1 and eventually(lambda: descendants() == before)


def test_system_v_memory_is_refused_until_it_is_detached():
    def attach():
        libc = ctypes.CDLL(None)
        libc.shmat.restype = ctypes.c_void_p
        address = libc.shmat(segment := libc.shmget(0, 4096, 0o600), None, 0)
        libc.shmctl(segment, 0, None)  # So that it goes with its last user.
        return lambda: libc.shmdt(ctypes.c_void_p(address))

    with ChildProxy(attach) as source:
        with pytest.raises(RuntimeError, match="System V.*register_at_copy"):
            source.clone()
        source.apply_sync(lambda detach: register_at_copy(before=detach))
        source.clone().close()


def test_a_private_map_of_a_file_that_may_still_change_is_refused():
    def build():
        state = InMap()
        state.memory = mmap.mmap(state.file.fileno(), 9, flags=mmap.MAP_PRIVATE)
        return state

    with ChildProxy(build) as source:
        with pytest.raises(RuntimeError, match="private map.*register_at_copy"):
            source.clone()
        source.apply_sync(lambda state: register_at_copy(before=state.memory.close))
        source.clone().close()


def lock_description(file):
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))


@pytest.mark.matrix
@pytest.mark.parametrize("mode", ["w", "w+"])
@pytest.mark.parametrize(
    "lock",
    [
        lambda file: fcntl.flock(file, fcntl.LOCK_EX),
        lambda file: fcntl.lockf(file, fcntl.LOCK_EX),
        lambda file: fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK),
        lock_description,
    ],
)
def test_every_kind_of_exclusive_lock_is_refused(tmp_path, lock, mode):
    with ChildProxy(lambda: open(tmp_path / "lock", mode)) as source:
        source.apply_sync(lock)
        with pytest.raises(RuntimeError, match="exclusive lock on .*lock"):
            source.clone()


def test_a_lock_of_a_forked_callers_is_not_the_objects(tmp_path):
    with open(tmp_path / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with ChildProxy(lambda: [1], backend=ProcessBackend(start="fork")) as source:
            assert source.clone().live[0] == 1


def test_timers_go_on_in_running_copies_only(closing, tmp_path):
    def build():
        signal.signal(signal.SIGALRM, lambda *_: (tmp_path / str(os.getpid())).touch())
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        signal.setitimer(signal.ITIMER_PROF, 1000)
        return Echo()

    batch = closing(AsyncBatch([build]))
    snapshot, source = batch.snapshot(), batch.envs[0].pid
    time.sleep(0.1)
    (tmp_path / str(source)).unlink()
    assert eventually((tmp_path / str(source)).exists)
    batch.restore(snapshot)
    assert eventually((tmp_path / str(copy := batch.envs[0].pid)).exists)
    assert {int(file.name) for file in tmp_path.iterdir()} == {source, copy}
    assert batch.apply(lambda _: signal.getitimer(signal.ITIMER_PROF)[0])[0] > 900


class Ticker(Echo):
    async def start(self):
        async def tick():
            try:
                while True:
                    await asyncio.sleep(0.001)
                    self.value += 1
            finally:
                append_line(self.log, os.getpid())

        self.tasks = [asyncio.create_task(tick(), name="tick")]
        asyncio.get_running_loop().add_signal_handler(signal.SIGALRM, self.add, "alarm")
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)

    async def names(self):
        await asyncio.create_task(asyncio.sleep(0))
        return [task.get_name() for task in asyncio.all_tasks() - {asyncio.current_task()}]

    def close(self):
        signal.setitimer(signal.ITIMER_REAL, 0)


def test_tasks_go_on_in_a_copy_and_end_with_it(tmp_path):
    with AsyncBatch([lambda: Ticker(log=tmp_path / "log")]) as batch:
        batch.call("start")
        for _ in range(2):
            with batch.snapshot() as snapshot:
                assert batch.call("names") == [["tick"]]
                batch.restore(snapshot)
            batch.apply(lambda env: vars(env).update(value=0) or env.items.clear())
            assert eventually(lambda: batch.get("value")[0] and batch.get("items")[0])
            assert batch.call("names") == [["tick"]]
        pid = batch.envs[0].pid
        assert eventually(lambda: len(descendants()) == 2)
    assert (tmp_path / "log").read_text() == f"{pid}\n"
