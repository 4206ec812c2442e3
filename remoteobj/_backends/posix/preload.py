"""Importing once, in the supervisor, what every worker would import.

That is only an optimisation, and must not show. If the imports leave anything that forks would
share or lose, the supervisor starts again without them, and each worker imports for itself.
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
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import FunctionType
from typing import Any, NamedTuple

from remoteobj._copying import copy_hooks
from remoteobj._inherit.imports import is_users
from remoteobj._system import orphans, proc, processes, threads
from remoteobj._system.modules import after_import, file_of

_CHECK_SECONDS = 0.25
_ENDING_SECONDS = 0.05  # A thread that has been joined is listed a little longer.
_OWN_STATE = {"Random", "Generator", "RandomState", "TemporaryDirectory"}


class _ProcessState(NamedTuple):
    open_files: set[proc.OpenFile]
    shared_maps: list[proc.Map]
    signal_handlers: list[object]
    has_timer: bool
    children: list[int]


class Unshareable(NamedTuple):
    reason: str
    packages: list[str]  # The installed ones that were loaded.
    users_modules: int
    all_modules: int


def import_for_all(names: list[str], is_unwanted: Callable[[], bool]) -> Unshareable | None:
    """Return `None` if this process may be forked now. Workers report the imports that fail."""
    before, known = _process_state(), set(sys.modules)
    done, register = threading.Event(), atexit.register
    reasons: list[str] = []
    first_left_by: dict[str, str] = {}

    def exit_if_unwanted() -> None:
        while not done.wait(_CHECK_SECONDS):
            if is_unwanted():
                os.killpg(0, signal.SIGKILL)

    def note_exit_hook(*args: Any, **kwargs: Any) -> Any:
        # A library's own are inherited, and run in each worker.
        if is_users((frame := sys._getframe(1)).f_code.co_filename):
            reasons.append(f"importing {frame.f_globals.get('__name__')} registers an exit hook")
        return register(*args, **kwargs)

    streams: dict[str, object] = {"random": random.getstate()}
    after_import("numpy.random", lambda module: streams.update(numpy=_numpy_state()))
    watchdog = threading.Thread(target=exit_if_unwanted, daemon=True)
    watchdog.start()
    atexit.register = note_exit_hook
    copy_hooks.collect()  # Each worker inherits them, as if it had imported their modules itself.
    for name in (name for name in names if name not in sys.modules):
        with suppress(BaseException):
            importlib.import_module(name)
        first_left_by = dict.fromkeys(_left_since(before, watchdog), name) | first_left_by
    atexit.register = register
    done.set()
    watchdog.join()

    for thing in _left_since(before, watchdog):
        reasons.append(f"importing {first_left_by.get(thing, ', '.join(names))} leaves {thing}")
    new = {name: module for name, module in list(sys.modules.items()) if name not in known}
    own = {name: module for name, module in new.items() if is_users(file_of(module))}
    has_drawn = streams["random"] != random.getstate() or streams.get("numpy") != _numpy_state()
    for name, module in own.items():
        if kept := _own_state(module):
            reasons.append(f"importing {name} makes {kept}")
        elif has_drawn and _names_random(module):
            reasons.append(f"importing {name} draws a random number")
    if not reasons:
        return None
    for file in proc.open_files() - before.open_files:
        os.set_inheritable(file.fd, False)
    signal.setitimer(signal.ITIMER_REAL, 0)
    orphans.end(of_worker=None, spare=())
    tops = {name: file_of(module) for name, module in new.items() if "." not in name}
    packages = [name for name, file in tops.items() if file.endswith(".py") and name not in own]
    return Unshareable(reasons[0], packages, len(own), len(new))


def _left_since(before: _ProcessState, watchdog: threading.Thread) -> list[str]:
    """What forks would share or lose."""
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
    return [thing for thing, is_left in found.items() if is_left]


def _has_threads(watchdog: threading.Thread) -> bool:
    if set(threading.enumerate()) - {threading.main_thread(), watchdog}:
        return True

    def native_threads() -> set[int]:
        return threads.other_thread_ids() - {watchdog.native_id}

    if native_threads():
        threads.stop_fork_aware_pools()
    return bool(threads.wait_for_ending_threads(native_threads, _ENDING_SECONDS))


def _process_state() -> _ProcessState:
    open_files, shared_maps = proc.open_files(), proc.maps(" rw-s ")
    handlers: list[object] = [signal.getsignal(number) for number in signal.valid_signals()]
    has_timer = any(signal.getitimer(signal.ITIMER_REAL))
    return _ProcessState(open_files, shared_maps, handlers, has_timer, processes.children())


def _numpy_state() -> bytes | None:
    module = sys.modules.get("numpy.random")
    return pickle.dumps(module.get_state(legacy=False)) if module else None


def _names_random(module: Any) -> bool:
    """Whether a draw may have been the module's own: some libraries draw on import too."""
    loader = SourceFileLoader(module.__name__, file_of(module))
    with suppress(ImportError, OSError):
        return "random" in getattr(loader.get_code(module.__name__), "co_names", ())
    return True


def _own_state(module: object) -> str:
    """What a module keeps that each process is meant to have its own of, if anything."""
    values = list(vars(module).values())
    for value in values.copy():
        if type(value) is FunctionType:
            values += value.__defaults__ or ()
        elif issubclass(type(value), type) and is_users(file_of(sys.modules.get(value.__module__))):
            values += vars(value).values()
    for value in values:
        if type(value).__name__ in _OWN_STATE:
            return f"a {type(value).__name__} that it keeps"
    return ""
