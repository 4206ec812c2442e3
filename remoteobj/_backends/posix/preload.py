"""Imports once, in the supervisor, the modules that every worker would import.

The workers are forked afterwards, so they start sooner and share that memory. This is only an
optimisation, and must not change what a program does. But an import can leave something that forks
would share, such as an open file or a random generator, or that they would lose, such as a thread.
This module looks for such things. If it finds one, the supervisor starts again without those
imports (see `fresh_start.py`), and each worker imports the modules for itself.
"""

from __future__ import annotations

import atexit
import importlib
import os
import pickle
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from types import FunctionType
from typing import Any, NamedTuple

from remoteobj._copying import copy_hooks
from remoteobj._inherit.imports import is_users
from remoteobj._system import orphans, proc, processes, threads
from remoteobj._system.modules import after_import, file_of

_CHECK_SECONDS = 0.25  # How often the watchdog looks whether the caller is still there.
_ENDING_SECONDS = 0.05  # A thread that has been joined is listed for a little longer.
# The names of the types of which each process is meant to have its own instance.
_PER_PROCESS_TYPES = {"Random", "Generator", "RandomState", "TemporaryDirectory"}


class _ProcessState(NamedTuple):
    """What the imports must leave unchanged, for the process to be safe to fork."""

    open_files: set[proc.OpenFile]
    shared_maps: list[proc.Map]
    signal_handlers: list[object]
    has_timer: bool
    children: list[int]


class Unshareable(NamedTuple):
    """Why workers cannot share the imports, and what was imported."""

    reason: str
    packages: list[str]  # The installed packages, which might be shared without the user's modules.
    users_modules: int  # How many of the user's own modules were imported.
    all_modules: int  # How many modules were imported in all.


class _RandomStreams:
    """Remembers the states of Python's and NumPy's global generators, to detect a later draw."""

    def __init__(self) -> None:
        self._python_state = random.getstate()
        self._numpy_state: bytes | None = None
        after_import("numpy.random", self._record_numpy)

    def _record_numpy(self, _: object) -> None:
        self._numpy_state = _numpy_state()

    def have_changed(self) -> bool:
        return self._python_state != random.getstate() or self._numpy_state != _numpy_state()


def import_for_all(names: list[str], is_unwanted: Callable[[], bool]) -> Unshareable | None:
    """Import the modules `names`. Return `None` if this process is still safe to fork.

    An import that fails is ignored here, because the workers will meet and report the same error.
    If `is_unwanted` becomes true meanwhile, this process is killed.
    """
    before = _process_state()
    old_modules = set(sys.modules)
    streams = _RandomStreams()
    reasons: list[str] = []
    with _watchdog(is_unwanted) as watchdog, _reporting_exit_hooks(reasons):
        # Each worker inherits these hooks, as if it had imported their modules itself.
        copy_hooks.collect()
        culprits = _import_each(names, before, watchdog)
    for leftover in _left_since(before, watchdog):
        culprit = culprits.get(leftover, ", ".join(names))
        reasons.append(f"importing {culprit} leaves {leftover}")

    new = {name: module for name, module in list(sys.modules.items()) if name not in old_modules}
    users = {name: module for name, module in new.items() if is_users(file_of(module))}
    reasons += _check_users_modules(users, has_drawn=streams.have_changed())
    if not reasons:
        return None

    _clean_up_before_exec(before)
    packages = [
        name
        for name, module in new.items()
        if "." not in name and name not in users and file_of(module).endswith(".py")
    ]
    return Unshareable(reasons[0], packages, users_modules=len(users), all_modules=len(new))


@contextmanager
def _watchdog(is_unwanted: Callable[[], bool]) -> Iterator[threading.Thread]:
    """Run a thread that kills this process if it is no longer wanted, for an import may hang."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_CHECK_SECONDS):
            if is_unwanted():
                os.killpg(0, signal.SIGKILL)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        done.set()
        thread.join()


@contextmanager
def _reporting_exit_hooks(reasons: list[str]) -> Iterator[None]:
    """Add to `reasons` whenever the user's code registers an exit hook.

    A library's exit hooks are no obstacle: they are inherited, and run in each worker.
    """
    register = atexit.register

    def report_and_register(*args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        if is_users(frame.f_code.co_filename):
            reasons.append(f"importing {frame.f_globals.get('__name__')} registers an exit hook")
        return register(*args, **kwargs)

    atexit.register = report_and_register
    try:
        yield
    finally:
        atexit.register = register


def _import_each(
    names: list[str], before: _ProcessState, watchdog: threading.Thread
) -> dict[str, str]:
    """Import the modules. For each thing that was left, return the first module that left it."""
    culprits: dict[str, str] = {}
    for name in names:
        if name in sys.modules:
            continue
        with suppress(BaseException):
            importlib.import_module(name)
        for leftover in _left_since(before, watchdog):
            culprits.setdefault(leftover, name)
    return culprits


def _check_users_modules(modules: dict[str, Any], has_drawn: bool) -> list[str]:
    """The reasons why each worker must import these modules for itself, if there are any."""
    reasons = []
    for name, module in modules.items():
        kind = _per_process_value(module)
        if kind:
            reasons.append(f"importing {name} makes a {kind} that it keeps")
        elif has_drawn and _mentions_random(module):
            reasons.append(f"importing {name} draws a random number")
    return reasons


def _clean_up_before_exec(before: _ProcessState) -> None:
    """Undo what the imports left and `exec` would keep: descriptors, a timer and children."""
    for file in proc.open_files() - before.open_files:
        os.set_inheritable(file.fd, False)
    signal.setitimer(signal.ITIMER_REAL, 0)
    orphans.end(of_worker=None, spare=())


def _left_since(before: _ProcessState, watchdog: threading.Thread) -> list[str]:
    """Describe each change since `before` that forks would share or lose."""
    now = _process_state()
    files = ", ".join(sorted(file.name for file in now.open_files ^ before.open_files))
    found = {
        f"a file or socket open ({files})": files,
        "shared memory": now.shared_maps != before.shared_maps,
        "a signal handler": now.signal_handlers != before.signal_handlers,
        "a timer": now.has_timer != before.has_timer,
        "a child process": now.children != before.children,
        "a thread": _has_threads(watchdog),
    }
    return [leftover for leftover, is_left in found.items() if is_left]


def _has_threads(watchdog: threading.Thread) -> bool:
    """Whether a fork would lose a thread. Pools that can restart after a fork are stopped."""
    if set(threading.enumerate()) - {threading.main_thread(), watchdog}:
        return True

    def native_threads() -> set[int]:
        return threads.other_thread_ids() - {watchdog.native_id}

    if native_threads():
        threads.stop_fork_aware_pools()
    return bool(threads.wait_for_ending_threads(native_threads, _ENDING_SECONDS))


def _process_state() -> _ProcessState:
    open_files = proc.open_files()
    shared_maps = proc.maps(" rw-s ")  # Those that are readable, writable and shared.
    handlers: list[object] = [signal.getsignal(number) for number in signal.valid_signals()]
    has_timer = any(signal.getitimer(signal.ITIMER_REAL))
    return _ProcessState(open_files, shared_maps, handlers, has_timer, processes.children())


def _numpy_state() -> bytes | None:
    module = sys.modules.get("numpy.random")
    return pickle.dumps(module.get_state(legacy=False)) if module else None


def _mentions_random(module: Any) -> bool:
    """Whether a draw may have been this module's own, for some libraries draw on import too."""
    loader = SourceFileLoader(module.__name__, file_of(module))
    with suppress(ImportError, OSError):
        return "random" in getattr(loader.get_code(module.__name__), "co_names", ())
    return True


def _per_process_value(module: object) -> str:
    """Find a value in `module` that processes must not share, and return its type's name, or "".

    This looks at globals, at functions' default arguments, and at attributes of the user's classes.
    """
    module_globals = list(vars(module).values())
    values = module_globals.copy()
    for value in module_globals:
        # `isinstance` would ask a value for its `__class__`, which can run the user's code.
        if type(value) is FunctionType:
            values += value.__defaults__ or ()
        elif issubclass(type(value), type) and is_users(file_of(sys.modules.get(value.__module__))):
            values += vars(value).values()
    for value in values:
        if type(value).__name__ in _PER_PROCESS_TYPES:
            return type(value).__name__
    return ""
