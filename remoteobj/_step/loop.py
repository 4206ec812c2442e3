"""Chooses the code for the hot path of a step: `loop_c.c` if it was built, or else `loop_py.py`.

The two do the same. `REMOTEOBJ_PURE_PYTHON=1` chooses the Python one.
"""

import os
import sys
from contextlib import suppress

from remoteobj._step import loop_py

_WANTS_PYTHON = os.environ.get("REMOTEOBJ_PURE_PYTHON", "0") not in ("", "0")
# The extension relies on the GIL, so importing it would turn the GIL on in a free-threaded Python.
_IS_FREE_THREADED = "t" in getattr(sys, "abiflags", "")

_chosen = loop_py
if not _WANTS_PYTHON and not _IS_FREE_THREADED:
    with suppress(ImportError):
        from remoteobj._step import loop_c as _chosen  # type: ignore[no-redef]

IN_USE = "pure Python" if _chosen is loop_py else "compiled"

step_rows = _chosen.step_rows
add_row = _chosen.add_row
columns = _chosen.columns
publish = _chosen.publish
spin = _chosen.spin
load_streams = _chosen.load_streams
