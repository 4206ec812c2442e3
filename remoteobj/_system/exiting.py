"""Takes the steps of Python's exit one at a time.

A worker cannot always leave those steps to the interpreter. It may have to end by `os._exit`, to
limit the wait for its threads, or to drop the exit hooks that a fork has inherited. The standard
library has only private names for these steps, so their uses are kept together here.
"""

from __future__ import annotations

import atexit
import sys
import threading
import weakref
from typing import Any

_finalize: Any = weakref.finalize


def join_threads() -> None:
    """Shut executors down, and wait for every thread that is not a daemon."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_hooks() -> None:
    """Run the functions that `atexit` has, and forget them."""
    atexit._run_exitfuncs()


def run_finalizers() -> None:
    """Run each `weakref.finalize` that is due at exit, but no other exit hook."""
    _finalize._exitfunc()


def pending_finalizers() -> list[weakref.finalize[..., Any]]:
    """Each `weakref.finalize` that has not run yet."""
    return list(_finalize._registry)


def drop_inherited_exit_hooks() -> None:
    """In a fork: forget everything that the parent would do at its exit.

    `weakref` and `multiprocessing` register their own hooks only once. They are set up again here,
    so that they still clean up what this process goes on to make.
    """
    atexit._clear()
    for finalizer in pending_finalizers():
        finalizer.atexit = False
    _finalize._registered_with_atexit = False
    util = sys.modules.get("multiprocessing.util")
    if util:  # Do what `multiprocessing` does in a child of its own.
        vars(sys.modules["multiprocessing.process"])["_children"] = set()
        util._finalizer_registry.clear()
        util._run_after_forkers()
        atexit.register(util._exit_function)
