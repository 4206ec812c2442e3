"""Flushes the buffers of Python's files.

What is still in a buffer is lost if a process ends by `os._exit`, and is written twice if the
process forks. Python keeps no list of its open files, so they are found by searching all objects.
"""

from __future__ import annotations

import gc
import io
import sys
from collections.abc import Iterable
from contextlib import suppress

_BUFFERED_CLASSES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def flush_output() -> None:
    """Flush the standard output and the error output, which may be missing or closed."""
    for stream in sys.stdout, sys.stderr:
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def buffered_files() -> list[io.IOBase]:
    """Find the file objects that may have unwritten data.

    The search skips what `gc.freeze` has frozen, such as the files that a fork of the caller has
    inherited.
    """
    return [each for each in gc.get_objects() if type(each) in _BUFFERED_CLASSES]


def flush_files(files: Iterable[io.IOBase] | None = None) -> None:
    """Flush the standard streams and `files`. By default those are all buffered files."""
    flush_output()
    if files is None:
        files = buffered_files()
    for file in files:
        with suppress(OSError, ValueError):
            file.flush()
