"""Named files and temporary folders, which copies must not corrupt, delete or leave behind."""

import bz2
import fcntl
import gzip
import io
import lzma
import mmap
import os
import sqlite3
import tarfile
import tempfile
import zipfile
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest

from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, register_at_copy
from tests.support.envs import Echo
from tests.support.processes import eventually


@pytest.mark.extended
def test_an_env_that_has_drawn_a_plot_is_copied():
    def draw(_):
        from matplotlib.figure import Figure

        figure = Figure(figsize=(1, 1))
        figure.subplots().set_title("reward")
        picture = io.BytesIO()
        figure.savefig(picture, format="raw")
        return picture.getvalue()

    with AsyncBatch([Echo]) as batch:
        pictures = batch.apply(draw)
        batch.restore(batch.snapshot())
        assert batch.apply(draw) == pictures


def mapped(file):
    with file:
        file.truncate(9)
        return mmap.mmap(file.fileno(), 9)


def locked(file):
    fcntl.lockf(file, fcntl.LOCK_SH)
    return file


@pytest.mark.parametrize("moment", ["before", "after_in_parent", "after_in_child"])
def test_a_fork_hook_may_close_any_kind_of_file(moment):
    def close_and_reuse(env):
        """Another file takes the descriptors' numbers."""
        if env.files:
            while env.files:
                env.files.pop().close()
            env.others = [open(os.devnull) for _ in range(3)]  # noqa: SIM115

    def build():
        env = Echo()
        env.files = [
            locked(open(__file__)),  # noqa: SIM115
            open("inside", "w"),  # noqa: SIM115
            tempfile.TemporaryFile(),  # noqa: SIM115
            mapped(open("mapped", "w+b")),  # noqa: SIM115
            mapped(tempfile.TemporaryFile()),  # noqa: SIM115
        ]
        os.register_at_fork(**{moment: lambda: close_and_reuse(env)})
        return env

    with AsyncBatch([build], backend=ProcessBackend(workdir=True)) as batch:
        batch.restore(batch.snapshot())
        batch.restore(batch.snapshot())
        batch.apply(close_and_reuse)  # If the hook ran only in the parents.
        assert batch.apply(lambda env: [each.read() for each in env.others]) == [[""] * 3]


class Sandbox(Echo):
    def renew(self):
        self.folder = tempfile.TemporaryDirectory()
        return self.folder.name


@pytest.mark.parametrize(
    "let_go",
    [
        Sandbox.renew,
        lambda env: [env.folder.cleanup(), env.folder.cleanup()],
    ],
    ids=["dropped", "cleaned up"],
)
@pytest.mark.filterwarnings("ignore:Implicitly cleaning up")
def test_the_last_copy_to_let_go_removes_a_temporary_folder(let_go):
    with ChildProxy(Sandbox) as source:
        folder = source.call_sync("renew")
        with source.clone() as first, first.clone() as second:
            for proxy in first, source, second:
                assert os.path.exists(folder)
                proxy.apply_sync(let_go)
            assert not os.path.exists(folder)


@pytest.mark.filterwarnings("ignore:Implicitly cleaning up")
def test_a_snapshot_keeps_a_temporary_folder_and_a_restore_removes_the_former_envs():
    with AsyncBatch([Sandbox]) as batch:
        (saved,) = batch.call("renew")
        with batch.snapshot() as snapshot:
            for _ in range(2):
                (own,) = batch.call("renew")
                batch.restore(snapshot)
                assert eventually(lambda: not os.path.exists(own))  # noqa: B023
                assert os.path.exists(saved)
            (last,) = batch.call("renew")
        assert not os.path.exists(saved)
    assert not os.path.exists(last)


def test_no_copy_removes_a_forked_callers_temporary_folder():
    with tempfile.TemporaryDirectory() as folder:
        with ChildProxy(list, backend=ProcessBackend(start="fork")) as source:
            clone = source.clone()
        clone.close()
        assert os.path.exists(folder)


def with_sqlite_loaded(path):
    """Then an empty file could be taken for a new database."""
    sqlite3.connect(":memory:").close()
    os.hidden_from_the_object = open(path, "w+")  # noqa: SIM115
    return lambda: os.hidden_from_the_object.close()


def open_descriptor(path):
    fd = os.open(path, os.O_RDWR | os.O_CREAT)
    os.write(fd, b"state")
    return lambda: os.close(fd)


UPDATED = [
    lambda path: open(path, "w+").close,  # noqa: SIM115
    lambda path: np.memmap(path, mode="w+", shape=9)._mmap.close,
    with_sqlite_loaded,
    open_descriptor,
]
PACKED = [
    lambda path: gzip.open(path, "wt").close,  # noqa: SIM115
    lambda path: gzip.open(path, "ab").close,  # noqa: SIM115
    lambda path: bz2.open(path, "wt").close,  # noqa: SIM115
    lambda path: lzma.open(path, "wb").close,  # noqa: SIM115
    lambda path: zipfile.ZipFile(path, "w").close,
    lambda path: tarfile.open(path, "w").close,  # noqa: SIM115
    lambda path: tarfile.open(path, "w:xz").close,  # noqa: SIM115
    lambda path: tarfile.open(str(path), "w|gz").close,  # noqa: SIM115
    lambda path: open(f"{path}.zst", "wb").close,  # noqa: SIM115
]


@pytest.mark.parametrize(("finding", "openers"), [("update", UPDATED), ("compressed", PACKED)])
def test_a_file_that_copies_would_corrupt_is_refused_outside_the_working_folder(
    tmp_path, finding, openers
):
    with ChildProxy(list, backend=ProcessBackend(workdir=True)) as source:
        for opener in openers:
            source.apply_sync(lambda undo, begin: undo.append(begin(tmp_path / "data")), opener)
            with pytest.raises(RuntimeError, match=f"{finding}.*/data.*workdir=True"):
                source.clone()
            source.apply_sync(lambda undo: undo.pop()())
        source.clone().close()


def test_files_that_copies_can_share_are_not_refused(tmp_path):
    def build():
        memory = SharedMemory(create=True, size=9)
        packed = gzip.open(tmp_path / "old.gz")  # noqa: SIM115
        in_memory = zipfile.ZipFile(io.BytesIO(), "w")
        database = sqlite3.connect(tmp_path / "db")
        return open(tmp_path / "log", "a+"), memory, packed, in_memory, database

    (tmp_path / "old.gz").write_bytes(gzip.compress(b"old"))
    with ChildProxy(build) as source:
        with source.clone() as clone:
            for proxy in source, clone:
                proxy.apply_sync(lambda held: held[0].write(held[2].read().decode()))
        source.apply_sync(lambda held: held[1].unlink())
    assert (tmp_path / "log").read_text() == "oldold"


class Recorder:
    def __init__(self, folder):
        self.folder = folder
        self.begin()

    def begin(self):
        self.path = Path(self.folder, f"{os.urandom(4).hex()}.gz")
        self.file = gzip.open(self.path, "wt")  # noqa: SIM115

    def end(self):
        self.file.close()

    def read(self):
        self.end()
        return gzip.decompress(self.path.read_bytes())


def test_each_copy_has_its_own_compressed_file_in_a_working_folder():
    with ChildProxy(lambda: Recorder("."), backend=ProcessBackend(workdir=True)) as source:
        source.call("file.write", "both ")
        with source.clone() as clone:
            source.call("file.write", "source")
            clone.call("file.write", "clone")
            assert clone.call_sync("read") == b"both clone"
        assert source.call_sync("read") == b"both source"


def test_hooks_give_each_copy_a_compressed_file_which_it_completes(tmp_path):
    def add_hooks(it):
        register_at_copy(before=it.end, after_in_source=it.begin, after_in_copy=it.begin)

    with ChildProxy(lambda: Recorder(tmp_path)) as source:
        source.apply_sync(add_hooks)
        source.call("file.write", "before")
        with source.clone() as clone:
            source.call_sync("file.write", "source")
            clone.call_sync("file.write", "clone")
    texts = sorted(gzip.decompress(path.read_bytes()) for path in tmp_path.iterdir())
    assert texts == [b"before", b"clone", b"source"]


def test_a_copy_removes_its_own_named_temporary_file():
    with ChildProxy(list) as source:
        with source.clone() as clone:
            clone.apply_sync(lambda held: held.append(tempfile.NamedTemporaryFile("w")))  # noqa: SIM115
            path = clone.apply_sync(lambda held: held[0].name)
        assert not os.path.exists(path)
