"""A fork loses other threads. So each must be stopped, or be one that its library replaces."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from time import monotonic, sleep
from typing import Any, NamedTuple, NoReturn

from remoteobj._copying import native_threads
from remoteobj._copying.holdings import Holdings
from remoteobj._copying.native_threads import NativeThread
from remoteobj._copying.resources import Resource, by_hooks, refuse
from remoteobj._system import platform, proc, processes, threads
from remoteobj._system.modules import imported
from remoteobj._system.threads import openmp_pause

_ENDING_SECONDS = 0.1  # A thread that was told to stop, or even joined, is listed a little longer.


class _Pool(NamedTuple):
    """Threads that a copy can do without, if they are idle. Both are the starts of names."""

    library: str
    name: str = ""  # Empty for those that have none.

    def has(self, thread: NativeThread) -> bool:
        is_named_so = thread.name.startswith(self.name) if self.name else not thread.name
        return is_named_so and thread.library.startswith(self.library)


# Before tokenizers 1, this pool is never rebuilt. But it is not used once a variable says so.
_OLD_TOKENIZERS = _Pool("tokenizers.")
_REPLACED = [
    # Arrow's fork handlers empty its pools and forget its thread for signals. All start on demand.
    _Pool("libarrow.so"),
    # jemalloc's hold its locks across a fork, and turn background purging off in the child.
    _Pool("libarrow.so", "jemalloc_bg_thd"),
    _Pool("libjemalloc", "jemalloc_bg_thd"),
    # torch.set_num_threads() starts a pthreadpool, which a child abandons for a new one.
    _Pool("libtorch_cpu."),
    # tokenizers 1 counts forks, and drops a pool that is from before the last.
    _Pool("tokenizers.", "tk-encode-"),
]
_REMEDY_BY_NAME = {
    "asyncio_": "In place of asyncio.to_thread, use an executor of your own. "
    + by_hooks("Shut it down", "make another"),
    "SDLTimer": by_hooks("Call pygame.quit()", "set pygame and its timers up again"),
    "SDLAudio": "Use SDL_AUDIODRIVER=dummy, and stop all sounds and music before each copy, with "
    "remoteobj.register_at_copy",
}
_USUAL_REMEDY = by_hooks("Stop and join them", "start them again")
_NATIVE_REMEDY = (
    f"{_USUAL_REMEDY}. If their library cannot stop them, have it start none: for OpenMP, pass "
    'backend=ProcessBackend(environ={"OMP_NUM_THREADS": "1"})'
)
_GVISOR_REMEDY = (
    "gVisor does not show what a thread waits for, so even a library's idle threads count here. "
    + _NATIVE_REMEDY
)


class Threads(Resource):
    def __init__(self) -> None:
        self.has_lost_some = False  # This is a copy, of a worker that had some left.
        self._left: list[NativeThread] = []

    def check(self, holdings: Holdings) -> None:
        self._left = []
        if not threads.other_thread_ids():
            return
        give_up = monotonic() + _ENDING_SECONDS
        while (names := python_threads()) and monotonic() < give_up:
            sleep(0.001)
        if names:
            _refuse(names, _USUAL_REMEDY)
        # GNU's joins its threads, and starts others for its next parallel region.
        for library in {each.name for each in proc.maps("/libgomp")}:
            with suppress(OSError):  # Its file may be gone.
                if pause := openmp_pause(library):
                    pause()
        stop_pools_that_heed_forks()
        give_up = monotonic() + _ENDING_SECONDS
        while True:
            self._left = native_threads.survey()
            if not (unknown := [each for each in self._left if not _is_replaced(each)]):
                return
            if monotonic() > give_up:
                remedy = _GVISOR_REMEDY if platform.is_gvisor() else _NATIVE_REMEDY
                _refuse(list(map(str, unknown)), remedy)
            sleep(0.001)

    def adopt(self) -> None:
        self.has_lost_some |= bool(self._left)
        if any(map(_OLD_TOKENIZERS.has, self._left)):
            os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _is_replaced(thread: NativeThread) -> bool:
    if _OLD_TOKENIZERS.has(thread):
        return str(getattr(imported("tokenizers"), "__version__", "")).startswith("0.")
    return any(pool.has(thread) for pool in _REPLACED)


def _refuse(names: list[str], usual_remedy: str) -> NoReturn:
    remedies = {
        next((remedy for part, remedy in _REMEDY_BY_NAME.items() if part in n), usual_remedy)
        for n in names
    }
    finding = f"other threads ({', '.join(names)})"
    refuse(finding, ". ".join(sorted(remedies)), "a copy would lack them")


def python_threads() -> list[str]:
    """Their names. Python also lists a native thread that once ran its code, even after its end."""
    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    return [each.name for each in others if type(each).__name__ != "_DummyThread"]


def stop_pools_that_heed_forks() -> None:
    """Some, such as OpenBLAS's, stop themselves for a fork."""
    if not (pid := processes.fork()):
        os._exit(0)
    processes.reap(pid)


class TqdmMonitors(Resource):
    """A monitor outlasts its bars. It can be told to end, and the next bar starts another."""

    def __init__(self) -> None:
        self._stopped: list[Any] = []

    def pause(self) -> None:
        if module := imported("tqdm._monitor"):
            self._stopped = [t for t in threading.enumerate() if isinstance(t, module.TMonitor)]
            for monitor in self._stopped:
                monitor.exit()

    def resume_source(self) -> None:
        while self._stopped:
            if (old := self._stopped.pop()).get_instances():
                old.tqdm_cls.monitor = type(old)(old.tqdm_cls, old.sleep_interval)

    resume_copy = resume_source
