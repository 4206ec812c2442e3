import ctypes
import gc
import io
import mmap
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from remoteobj import ChildProxy, LocalProxy, ProcessBackend, SerializationError, WorkerDied
from tests.support.objects import Thing, segfault
from tests.support.processes import descendants


class Owner(Thing):
    """Like NetHack, it has a folder that goes when it is closed or finalised."""

    def __init__(self, log):
        super().__init__(log)
        self.folder = tempfile.TemporaryDirectory()
        Path(self.folder.name, "level").write_text("abcdef")
        self.level = open(Path(self.folder.name, "level"), "rb", buffering=0)  # noqa: SIM115
        self.notes = open(log.with_suffix(".notes"), "w")  # noqa: SIM115

    def has_folder(self):
        return os.path.exists(self.folder.name)


@pytest.mark.parametrize("first", [0, 1])
def test_a_clone_is_independent_and_the_last_one_closes(tmp_path, first):
    source = ChildProxy(lambda: Owner(tmp_path / "log"))
    source.call("add", 1)
    source.call("level.read", 2)
    source.call("notes.write", "once ")
    items = source.ref_sync("items.copy")
    pair = [source, clone := source.clone()]
    assert clone.call_sync("add", 2) == 2 and source.live.items == [1] and clone.pid != source.pid
    assert [each.call_sync("level.read", 2) for each in pair] == [b"cd", b"cd"]
    with pytest.raises(SerializationError, match="another worker"):
        clone.call_sync("echo", items)

    pair[first].call("notes.write", "first ")
    pair.pop(first).close()
    (last,) = pair
    last.call("notes.write", "last")
    folder = last.get_sync("folder.name")
    assert last.live.has_folder() and not (tmp_path / "log").exists()
    last.close()
    assert (tmp_path / "log").read_text() == "closed\n" and not os.path.exists(folder)
    assert (tmp_path / "log.notes").read_text() == "once first last"


def reopen_notes(owner):
    owner.notes.close()
    owner.notes = open(owner.notes.name, "a")  # noqa: SIM115


def rewrap_notes(owner):
    owner.notes = io.TextIOWrapper(owner.notes.detach())


@pytest.mark.parametrize("change", [reopen_notes, rewrap_notes])
def test_a_file_that_changes_between_clones_is_still_written_once(tmp_path, change):
    with ChildProxy(lambda: Owner(tmp_path / "log")) as source:
        source.clone().close()
        source.apply_sync(change)
        source.call("notes.write", "once ")
        with source.clone() as clone:
            clone.apply_sync(change)
            clone.call("notes.write", "own")
    assert (tmp_path / "log.notes").read_text() == "once own"


def test_an_open_log_is_searched_for_once(tmp_path):
    """The search would unshare the memory of every copy."""

    def count_searches(owner):
        get_objects = gc.get_objects
        gc.get_objects = lambda: owner.add(1) and get_objects()

    with ChildProxy(lambda: Owner(tmp_path / "log")) as source:
        source.apply_sync(count_searches)
        for _ in range(3):
            source.call("notes.write", "a")
            source.clone().close()
        assert source.live.items == [1] and (tmp_path / "log.notes").read_text() == "aaa"


def test_a_clone_keeps_the_write_ahead_log_of_its_database(tmp_path):
    def count():
        with closing(sqlite3.connect(tmp_path / "db")) as visitor:
            return visitor.execute("select count(*) from moves").fetchone()[0]

    with ChildProxy(lambda: sqlite3.connect(tmp_path / "db")) as source:
        source.live.executescript("pragma journal_mode=wal; create table moves (move)")
        with source.clone() as first:
            clone = first.clone()
    with clone:
        assert count() == 0
        clone.live.executescript("insert into moves values (1)")
        assert count() == 1


def test_a_transaction_is_refused_and_a_half_read_cursor_keeps_writers_out(tmp_path):
    with (
        ChildProxy(lambda: sqlite3.connect(tmp_path / "db")) as source,
        closing(sqlite3.connect(tmp_path / "db", timeout=0)) as visitor,
    ):
        source.live.execute("create table moves (move)")
        source.live.execute("insert into moves values (1), (2), (3)")
        with pytest.raises(RuntimeError, match="exclusive lock on .*db.*committing"):
            source.clone()
        source.live.commit()
        cursor = source.live.execute("select * from moves")
        with source.clone():
            cursor.close()
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                visitor.executescript("delete from moves")
        visitor.executescript("delete from moves")


def test_a_clone_crashes_and_restarts_alone(tmp_path):
    with ChildProxy(lambda: Thing(tmp_path / "log"), on_crash="restart") as source:
        source.call("add", 1)
        with source.clone() as clone:
            with pytest.raises(WorkerDied, match="SIGSEGV"):
                clone.apply_sync(segfault)
            assert (clone.live.items, source.live.items) == ([], [1])
            future = clone.call("sleep", 100)
            assert future.cancel() and clone.clone().call_sync("echo", 1) == 1
    assert (tmp_path / "log").read_text() == "closed\n" * 2


def start_thread():
    stop = threading.Event()
    threading.Thread(target=stop.wait, name="helper").start()
    return stop.set


def start_child():
    child = subprocess.Popen(["sleep", "100"])
    return lambda: (child.kill(), child.wait())


def open_pair(make):
    ends = make()
    return lambda: [os.close(end) if type(end) is int else end.close() for end in ends]


HAZARDS = {
    r"other threads \(helper\)": start_thread,
    "child processes": start_child,
    "socket:": lambda: open_pair(socket.socketpair),
    "pipe:": lambda: open_pair(os.pipe),
    "anonymous shared memory": lambda: mmap.mmap(-1, 100).close,
}


def test_native_threads_under_gvisor_are_refused_with_that_cause():
    def imitate(_):
        os.uname = lambda: os.uname_result(("Linux", "host", "4.19.0-gvisor", "#1", "x86_64"))
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)

    with ChildProxy(list) as proxy:
        proxy.apply_sync(imitate)
        with pytest.raises(RuntimeError, match="native thread.*gVisor.*OMP_NUM_THREADS"):
            proxy.clone()


def test_what_copies_would_share_is_refused():
    with ChildProxy(list) as proxy:
        before = descendants()
        for finding, begin in HAZARDS.items():
            proxy.apply_sync(lambda undo, begin: undo.append(begin()), begin)
            with pytest.raises(RuntimeError, match=f"cannot copy.*{finding}.*replay"):
                proxy.clone()
            proxy.apply_sync(lambda undo: undo.pop()() and None)
            proxy.apply_sync(lambda _: [t.join() for t in threading.enumerate()[1:]])
        assert descendants() == before
        proxy.clone().close()
    with pytest.raises(RuntimeError, match="your own process"):
        LocalProxy(list).clone()


@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_a_pipe_from_the_caller_counts_only_if_the_object_has_it(start):
    ours, theirs = multiprocessing.Pipe()
    backend = ProcessBackend(start=start)
    with ours, theirs, ChildProxy(list, backend=backend) as plain:
        plain.clone().close()
        with ChildProxy(lambda: {"line": [theirs]}, backend=backend) as connected:  # noqa: SIM117
            with pytest.raises(RuntimeError, match="socket:"):
                connected.clone()


def test_only_local_workers_on_linux_are_copied(backend, request):
    with ChildProxy(lambda: [1], backend=backend()) as proxy:
        if request.node.callspec.params["backend"] in ("fresh", "fork"):
            assert proxy.clone().live[0] == 1
        else:
            with pytest.raises(RuntimeError, match="on Ray or outside Linux.*replay"):
                proxy.clone()


@pytest.mark.parametrize("is_finished", [False, True])
def test_tqdms_monitor_is_stopped_and_started_again(is_finished):
    def start_a_bar():
        import tqdm

        bar = tqdm.tqdm(total=2, file=io.StringIO())
        return bar.close() or bar if is_finished else bar

    def use(bar):
        had_monitor = bar.monitor.is_alive()
        items = list(type(bar)(range(2), file=io.StringIO()))
        return had_monitor, items, bar.monitor.is_alive()

    with ChildProxy(start_a_bar, timeout=20) as source, source.clone() as clone:
        assert source.apply_sync(use) == clone.apply_sync(use) == (not is_finished, [0, 1], True)
