"""The hot path of a step: `loop_c.c` if it was built, or else its twin `loop_py.py`."""

import os
import sys

from remoteobj._step import loop_py

# The extension relies on the GIL, so importing it would turn that on in a free-threaded Python.
_IS_FREE_THREADED = "t" in getattr(sys, "abiflags", "")

_chosen = loop_py
if os.environ.get("REMOTEOBJ_PURE_PYTHON", "0") in ("", "0") and not _IS_FREE_THREADED:
    try:  # noqa: SIM105
        from remoteobj._step import loop_c as _chosen  # type: ignore[no-redef]
    except ImportError:
        pass

IN_USE = "pure Python" if _chosen is loop_py else "compiled"

step_rows, add_row, columns = _chosen.step_rows, _chosen.add_row, _chosen.columns
publish, spin = _chosen.publish, _chosen.spin
load_streams = _chosen.load_streams
