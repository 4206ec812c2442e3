"""Makes sure that a copy can do without its source's other threads, which a fork loses.

A thread does no harm if we can stop it before the fork, or if it is idle and belongs to a library
that is known to replace its threads after a fork. Any other thread is refused: the copy might wait
for it for ever.
"""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from remoteobj._copying import native_threads
from remoteobj._copying.native_threads import NativeThread
from remoteobj._copying.ownership import Ownership
from remoteobj._copying.resources import Resource, hook_remedy, refuse
from remoteobj._system import proc
from remoteobj._system.modules import imported
from remoteobj._system.platform import is_gvisor
from remoteobj._system.threads import (
    openmp_pause,
    other_thread_ids,
    stop_fork_aware_pools,
    wait_for_ending_threads,
)

_ENDING_SECONDS = 0.1  # How long to wait for threads that may have been told to stop.


class _ThreadPool(NamedTuple):
    """Recognizes the threads of one library's pool."""

    library_prefix: str  # The start of the name of the library's file.
    name_prefix: str = ""  # The start of the threads' names. Empty if they have no names.

    def includes(self, thread: NativeThread) -> bool:
        if not thread.library.startswith(self.library_prefix):
            return False
        if self.name_prefix:
            return thread.name.startswith(self.name_prefix)
        return not thread.name


# The pools that a copy can do without, if their threads are idle.
_DISPENSABLE_POOLS = [
    # Arrow's fork handlers empty its pools and forget its thread for signals. All start on demand.
    _ThreadPool("libarrow.so"),
    # jemalloc's handlers keep its locks across a fork, and stop background purging in the copy.
    _ThreadPool("libarrow.so", "jemalloc_bg_thd"),
    _ThreadPool("libjemalloc", "jemalloc_bg_thd"),
    # torch.set_num_threads() starts a pthreadpool, which a fork abandons for a new one.
    _ThreadPool("libtorch_cpu."),
    # Version 1 of tokenizers counts forks, and drops a pool that is from before the last fork.
    _ThreadPool("tokenizers.", "tk-encode-"),
]
# Older versions of tokenizers never rebuild their pool. But a variable keeps them from using it.
_OLD_TOKENIZERS_POOL = _ThreadPool("tokenizers.")

# Remedies for the threads whose names contain these words.
_REMEDIES_BY_NAME = {
    "asyncio_": (
        "In place of asyncio.to_thread, use an executor of your own. "
        + hook_remedy("Shut it down", "make another")
    ),
    "SDLTimer": hook_remedy("Call pygame.quit()", "set pygame and its timers up again"),
    "SDLAudio": (
        "Use SDL_AUDIODRIVER=dummy, and stop all sounds and music before each copy, with "
        "remoteobj.register_at_copy"
    ),
}
_PYTHON_REMEDY = hook_remedy("Stop and join them", "start them again")
_NATIVE_REMEDY = (
    f"{_PYTHON_REMEDY}. If their library cannot stop them, have it start none: for OpenMP, pass "
    'backend=ProcessBackend(environ={"OMP_NUM_THREADS": "1"})'
)
_GVISOR_REMEDY = (
    "gVisor does not show what a thread waits for, so even a library's idle threads count here. "
    + _NATIVE_REMEDY
)


class Threads(Resource):
    """Stops the thread pools that can be stopped, and refuses the threads that a copy needs."""

    def __init__(self) -> None:
        # Whether this worker is a copy, and it or one of its sources lost threads in a fork.
        self.has_lost_some = False
        self._remaining: list[NativeThread] = []  # The threads that the last check found.

    def check(self, ownership: Ownership) -> None:
        self._remaining = []
        if not other_thread_ids():
            return
        names = wait_for_ending_threads(_python_thread_names, _ENDING_SECONDS)
        if names:
            _refuse(names, _PYTHON_REMEDY)

        _stop_gnu_openmp()
        stop_fork_aware_pools()
        needed = wait_for_ending_threads(self._find_needed_threads, _ENDING_SECONDS)
        if needed:
            remedy = _GVISOR_REMEDY if is_gvisor() else _NATIVE_REMEDY
            _refuse([str(thread) for thread in needed], remedy)

    def _find_needed_threads(self) -> list[NativeThread]:
        """Record the remaining threads, and return those that a copy could not do without."""
        self._remaining = native_threads.survey()
        return [thread for thread in self._remaining if not _is_dispensable(thread)]

    def set_up_copy(self) -> None:
        if self._remaining:
            self.has_lost_some = True
        if any(_OLD_TOKENIZERS_POOL.includes(thread) for thread in self._remaining):
            os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _python_thread_names() -> list[str]:
    """The names of the threads that Python has started, apart from the main thread."""
    names = []
    for thread in threading.enumerate():
        # Python lists a native thread that has once run Python code, even after its end.
        is_native = type(thread).__name__ == "_DummyThread"
        if thread is not threading.main_thread() and not is_native:
            names.append(thread.name)
    return names


def _stop_gnu_openmp() -> None:
    """Have GNU's OpenMP join its threads. It starts others for its next parallel region."""
    libraries = {each.name for each in proc.maps(containing="/libgomp")}
    for library in libraries:
        with suppress(OSError):  # The library's file may be gone.
            pause = openmp_pause(library)
            if pause:
                pause()


def _is_dispensable(thread: NativeThread) -> bool:
    if _OLD_TOKENIZERS_POOL.includes(thread):
        version = getattr(imported("tokenizers"), "__version__", "")
        return str(version).startswith("0.")
    return any(pool.includes(thread) for pool in _DISPENSABLE_POOLS)


def _refuse(thread_names: list[str], usual_remedy: str) -> NoReturn:
    remedies = {_remedy_for(name) or usual_remedy for name in thread_names}
    refuse(
        f"other threads ({', '.join(thread_names)})",
        ". ".join(sorted(remedies)),
        harm="a copy would lack them",
    )


def _remedy_for(thread_name: str) -> str | None:
    for word, remedy in _REMEDIES_BY_NAME.items():
        if word in thread_name:
            return remedy
    return None


class TqdmMonitors(Resource):
    """Stops the monitor thread of tqdm, which goes on running after its progress bars are closed.

    A monitor is started again only if it still has bars. Otherwise the next bar starts one.
    """

    def __init__(self) -> None:
        self._stopped: list[Any] = []

    def pause(self) -> None:
        module = imported("tqdm._monitor")
        if not module:
            return
        threads = threading.enumerate()
        self._stopped = [thread for thread in threads if isinstance(thread, module.TMonitor)]
        for monitor in self._stopped:
            monitor.exit()

    def resume_source(self) -> None:
        while self._stopped:
            old = self._stopped.pop()
            if old.get_instances():
                monitor_class = type(old)
                old.tqdm_cls.monitor = monitor_class(old.tqdm_cls, old.sleep_interval)

    def resume_copy(self) -> None:
        self.resume_source()
