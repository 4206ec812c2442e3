"""Refuses to copy a worker whose copies would corrupt a named file that it has open.

A file with a name, outside the private working folder, is shared by all the copies. They can add to
one log, because they share its position. They can share an SQLite database, whose writers use
locks. But they cannot share a file that is changed in place. Nor can they share a compressed file
or an archive, whose writer keeps a part of the file in memory.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from remoteobj._copying.disk_files import (
    DiskFiles,
    is_open_for_update,
    is_sqlite_database,
    is_writable,
)
from remoteobj._copying.ownership import Ownership
from remoteobj._copying.resources import Resource, hook_remedy, refuse
from remoteobj._copying.workdir import Workdir
from remoteobj._system import proc
from remoteobj._system.modules import imported
from remoteobj._system.proc import OpenFile

# Classes are given as "module.Class", so that no module is imported for the sake of this check.
# An archive may write through a compressor, so the archives come first, and are closed first.
_ARCHIVES_AND_COMPRESSORS = [
    "tarfile.TarFile",
    "zipfile.ZipFile",
    "gzip.GzipFile",
    "bz2.BZ2File",
    "lzma.LZMAFile",
    "compression.zstd.ZstdFile",
]
_NAMED_TEMPORARY_FILE = "tempfile._TemporaryFileWrapper"
# If another library compresses a file, only the file's name shows it.
_COMPRESSED_SUFFIXES = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".tar", ".parquet")
_SQLITE_SUFFIXES = ("-wal", "-shm", "-journal")  # Of the files that SQLite keeps beside a database.

_WORKDIR_REMEDY = (
    "Keep it in the folder that ProcessBackend(workdir=True) gives each copy, by a relative path"
)
_NEW_NAME_REMEDY = hook_remedy("close it", "open a file with a new name")


class _Writer(NamedTuple):
    """A Python object, such as a `ZipFile`, and the file to which it writes."""

    instance: Any
    file: OpenFile


class NamedFiles(Resource):
    def __init__(self, workdir: Workdir, disk_files: DiskFiles) -> None:
        self._workdir = workdir
        self._disk_files = disk_files

    def check(self, ownership: Ownership) -> None:
        files = self._shared_and_writable(ownership)
        self._refuse_compressed(files)
        self._refuse_updated(files, ownership)

    def finish(self, ownership: Ownership) -> None:
        """Complete archives and delete named temporary files, as their finalizers would.

        `check` refuses both kinds, so any that is open now belongs to this process alone.
        """
        files = self._shared_and_writable(ownership)
        for writer in self._find_writers(
            files, [*_ARCHIVES_AND_COMPRESSORS, _NAMED_TEMPORARY_FILE]
        ):
            with suppress(OSError, ValueError):
                writer.instance.close()

    def _refuse_compressed(self, files: set[OpenFile]) -> None:
        compressed = {file for file in files if file.name.endswith(_COMPRESSED_SUFFIXES)}
        for writer in self._find_writers(files, _ARCHIVES_AND_COMPRESSORS):
            compressed.add(writer.file)
        if compressed:
            _refuse(
                "a compressed file or an archive open for writing", compressed, _NEW_NAME_REMEDY
            )

    def _refuse_updated(self, files: set[OpenFile], ownership: Ownership) -> None:
        updated = {file for file in files if is_open_for_update(file) and not _is_memory(file)}
        databases = {file for file in updated if _is_part_of_database(file, ownership)}
        # An empty file looks like a new database, but SQLite would have no file object for it.
        for writer in self._find_writers(databases, ["io.FileIO"]):
            databases.discard(writer.file)
        updated -= databases
        if updated:
            remedy = f'open it with "a" or "a+" if it is a log; or {_NEW_NAME_REMEDY}'
            _refuse("a file open for update", updated, remedy)

    def _shared_and_writable(self, ownership: Ownership) -> set[OpenFile]:
        """The object's writable files of which a copy does not get its own."""
        files = []
        for file in ownership.files:
            if not file.is_on_disk or not is_writable(file):
                continue
            if self._workdir.contains(file.name) or ownership.is_common(file):
                continue
            has_name = os.fstat(file.fd).st_nlink > 0
            if has_name:
                files.append(file)
        return ownership.in_use(files)

    def _find_writers(self, files: Iterable[OpenFile], class_names: list[str]) -> list[_Writer]:
        """The instances of the named classes that write to one of `files`, class by class."""
        # The search unshares most of a fork's memory, so a plain log must not cause a search.
        files_by_fd = {file.fd: file for file in files if not self._is_plain_log(file)}
        classes = _imported_classes(class_names)
        if not files_by_fd or not classes:
            return []
        instances = [each for each in gc.get_objects() if issubclass(type(each), classes)]
        writers = []
        for kind in classes:
            for instance in instances:
                if not isinstance(instance, kind):
                    continue
                fd = _underlying_fd(instance)
                if fd in files_by_fd:
                    writers.append(_Writer(instance, files_by_fd[fd]))
        return writers

    def _is_plain_log(self, file: OpenFile) -> bool:
        return not is_open_for_update(file) and self._disk_files.is_known_as_text(file)


def _refuse(finding: str, files: Iterable[OpenFile], remedy: str) -> NoReturn:
    refuse(
        f"{finding} ({proc.join_names(files)})",
        f"{_WORKDIR_REMEDY}; or {remedy}",
        harm="the copies would corrupt it",
    )


def _imported_classes(class_names: list[str]) -> tuple[type, ...]:
    """Look up each "module.Class". A module that has not been imported has no instances."""
    classes = []
    for full_name in class_names:
        module_name, _, class_name = full_name.rpartition(".")
        module = imported(module_name)
        if module:
            classes.append(getattr(module, class_name))
    return tuple(classes)


def _underlying_fd(writer: Any) -> int:
    """The descriptor at the end of a chain of writers. -1 if it is closed or writes to memory."""
    with suppress(AttributeError, OSError, ValueError):
        if getattr(writer, "closed", False):
            return -1
        if hasattr(writer, "fileno"):
            return int(writer.fileno())
        if hasattr(writer, "fp"):  # A ZipFile.
            return _underlying_fd(writer.fp)
        if hasattr(writer, "fileobj"):  # A TarFile, or its stream.
            return _underlying_fd(writer.fileobj)
        return int(writer.fd)  # The file under a TarFile's stream.
    return -1


def _is_memory(file: OpenFile) -> bool:
    """Whether the file is named shared memory. It was given a name so that it could be shared."""
    return os.path.dirname(file.name) == "/dev/shm" and bool(proc.maps(containing=file.name))


def _is_part_of_database(file: OpenFile, ownership: Ownership) -> bool:
    """Whether the file is an SQLite database, or one of the files that SQLite keeps beside one."""
    database_path = file.name
    for suffix in _SQLITE_SUFFIXES:
        database_path = database_path.removesuffix(suffix)
    # Use a descriptor that is already open. Closing a new one would give up this process's locks.
    candidates = [each for each in proc.open_files() if each.name == database_path]
    return any(is_sqlite_database(each, ownership) for each in candidates)
