"""Named files outside the working folder are shared. Those that copies would corrupt are refused.

Copies can add to one log, for they share its position. They cannot share a file that is changed in
place, nor a compressed file or an archive, whose writer keeps a part of it in memory.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

from remoteobj._copying import disk_files
from remoteobj._copying.holdings import Holdings
from remoteobj._copying.resources import Resource, by_hooks, refuse
from remoteobj._system import proc
from remoteobj._system.modules import imported
from remoteobj._system.proc import OpenFile

# By module and class. An archive may write through a compressor, so archives are closed first.
_PACKERS = [
    ("tarfile", "TarFile"),
    ("zipfile", "ZipFile"),
    ("gzip", "GzipFile"),
    ("bz2", "BZ2File"),
    ("lzma", "LZMAFile"),
    ("compression.zstd", "ZstdFile"),
]
_NAMED_TEMPORARY_FILE = ("tempfile", "_TemporaryFileWrapper")
# Only a file's name shows that another library compresses it.
_PACKED_SUFFIXES = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".tar", ".parquet")
_OWN_COPY = (
    "Keep it in the folder that ProcessBackend(workdir=True) gives each copy, by a relative path"
)


class NamedFiles(Resource):
    def __init__(
        self, is_in_workdir: Callable[[str], bool], is_text_log: Callable[[OpenFile], bool]
    ) -> None:
        self._is_in_workdir = is_in_workdir
        self._is_text_log = is_text_log

    def check(self, holdings: Holdings) -> None:
        files = self._shared_and_written(holdings)
        packed = {file for file in files if file.name.endswith(_PACKED_SUFFIXES)}
        packed.update(file for _, file in self._writers(files, _PACKERS))
        if packed:
            remedy = by_hooks("close it", "open a file with a new name")
            _refuse("a compressed file or an archive open for writing", packed, remedy)
        updated = {file for file in files if _is_updated(file) and not _is_shared_memory(file)}
        databases = {file for file in updated if _is_part_of_database(file, holdings)}
        # An empty file looks like a new database, but SQLite would have no file object for it.
        databases.difference_update(
            file for _, file in self._writers(databases, [("io", "FileIO")])
        )
        updated -= databases
        if updated:
            remedy = 'open it with "a" or "a+" if it is a log; or '
            remedy += by_hooks("close it", "open a file with a new name")
            _refuse("a file open for update", updated, remedy)

    def finish(self, holdings: Holdings) -> None:
        """Complete archives and delete temporary files, in a copy that runs no finalizers.

        `check` refuses both kinds, so any that is open now belongs to this process alone.
        """
        files = self._shared_and_written(holdings)
        for writer, _ in self._writers(files, [*_PACKERS, _NAMED_TEMPORARY_FILE]):
            with suppress(OSError, ValueError):
                writer.close()

    def _shared_and_written(self, holdings: Holdings) -> set[OpenFile]:
        files = []
        for file in holdings.files:
            is_written = file.is_on_disk and disk_files.access(file) != os.O_RDONLY
            if not is_written or self._is_in_workdir(file.name) or holdings.is_common(file):
                continue
            if os.fstat(file.fd).st_nlink:
                files.append(file)
        return holdings.in_use(files)

    def _writers(
        self, files: Iterable[OpenFile], classes: list[tuple[str, str]]
    ) -> list[tuple[Any, OpenFile]]:
        """The instances of `classes` that write to one of `files`, in the order of `classes`."""
        # The search unshares most of a fork's memory, so a plain log must not cause one.
        by_fd = {
            file.fd: file for file in files if _is_updated(file) or not self._is_text_log(file)
        }
        kinds = tuple(
            getattr(imported(module), name) for module, name in classes if imported(module)
        )
        if not by_fd or not kinds:
            return []
        instances = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        writers = []
        for kind in kinds:
            for each in instances:
                if isinstance(each, kind) and _fd_under(each) in by_fd:
                    writers.append((each, by_fd[_fd_under(each)]))
        return writers


def _refuse(finding: str, files: Iterable[OpenFile], remedy: str) -> NoReturn:
    names = ", ".join(sorted({file.name for file in files}))
    refuse(f"{finding} ({names})", f"{_OWN_COPY}; or {remedy}", "the copies would corrupt it")


def _fd_under(writer: Any) -> int:
    """The descriptor that it writes to in the end, or -1 if it is closed or writes to memory."""
    with suppress(AttributeError, OSError, ValueError):
        if getattr(writer, "closed", False):
            return -1
        if hasattr(writer, "fileno"):
            return int(writer.fileno())
        for inner in "fp", "fileobj":  # Those of a ZipFile, and of a TarFile and its stream.
            if hasattr(writer, inner):
                return _fd_under(getattr(writer, inner))
        return int(writer.fd)  # The file under a TarFile's stream.
    return -1


def _is_updated(file: OpenFile) -> bool:
    """Whether each copy would write at a position of its own."""
    return disk_files.access(file) == os.O_RDWR and not disk_files.appends(file)


def _is_shared_memory(file: OpenFile) -> bool:
    """Memory is given a name in order to share it."""
    return os.path.dirname(file.name) == "/dev/shm" and bool(proc.maps(file.name))


def _is_part_of_database(file: OpenFile, holdings: Holdings) -> bool:
    """SQLite's writers take turns by locks, so copies can share a database."""
    database = file.name
    for suffix in "-wal", "-shm", "-journal":
        database = database.removesuffix(suffix)
    # Not by opening the database, for closing it again would give up this process's locks.
    candidates = [each for each in proc.open_files() if each.name == database]
    return any(disk_files.is_held_by_sqlite(each, holdings) for each in candidates)
