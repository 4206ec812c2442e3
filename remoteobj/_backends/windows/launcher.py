"""The caller's side of workers on Windows."""

import sys

assert sys.platform == "win32"

import os
import subprocess
import sysconfig
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

from remoteobj._backends.launch_options import LaunchOptions
from remoteobj._backends.windows import child
from remoteobj._backends.windows.channel import RingChannel, section
from remoteobj._backends.windows.job import Job
from remoteobj._backends.windows.waiting import EventPoller, set_event
from remoteobj._host.cancels import CancelWriter
from remoteobj._inherit.bootstrap import Bootstraps
from remoteobj._workers.backend import ExitInfo, Factory, Launcher, Transport

_KILLED = 0x10000  # The exit code that `multiprocessing` gives a process that it ends.
_CRASHES = {
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "an abort",
}


def _new_name() -> str:
    return f"remoteobj-{uuid.uuid4().hex}"


class _NamedMemory:
    """`Memory` with a section for each offset."""

    def __init__(self) -> None:
        self._name = _new_name()

    def map(self, offset: int, size: int) -> Any:
        return section(f"{self._name}-{offset}", size)


class WindowsLauncher(Launcher):
    def __init__(self, factories: Sequence[Factory], options: LaunchOptions) -> None:
        # The rings need 64-bit stores that other cores see in order.
        if (platform := sysconfig.get_platform()) != "win-amd64":
            raise NotImplementedError(f"on Windows, workers need an x86-64 Python, not {platform}")
        if getattr(sys, "frozen", False):  # Each worker would run the whole program again.
            raise NotImplementedError("a frozen program has no interpreter to start workers with")
        self._bootstraps = Bootstraps(
            factories, options.initializer, None, options.other_version, options.users_variables
        )
        self.memory, self._options, self._folder = _NamedMemory(), options, os.getcwd()

    def bootstrap(self, index: int) -> Factory:
        return self._options.with_template(self._bootstraps.for_worker(index))

    def start(self) -> "_WindowsTransport":
        return _WindowsTransport(
            self._options, self._folder if os.path.isdir(self._folder) else None
        )


class _WindowsTransport(RingChannel, Transport):
    def __init__(self, options: LaunchOptions, folder: str | None) -> None:
        super().__init__(name := _new_name(), "caller", "worker")
        self.poller, self._control, self._job = EventPoller(), child.Control(name), Job()
        numbers = self._control.cancels
        self._cancels = CancelWriter(numbers.__setitem__, numbers.__getitem__, child.MOST_CANCELS)
        interpreter = options.interpreter
        start = interpreter.start_data((name, os.getpid()))
        self._start = section(f"{name}-start", len(start))
        self._start[:] = start
        # A virtual environment's python.exe would start the real one, perhaps outside our job.
        python, environ = interpreter.base_executable, dict(options.environ)
        if os.path.normcase(python) != os.path.normcase(interpreter.executable):
            environ["__PYVENV_LAUNCHER__"] = interpreter.executable
        read = f"import mmap; data = mmap.mmap(-1, {len(start)}, tagname='{name}-start')"
        process = self._workdir = None
        try:
            if options.workdirs_in:
                self._workdir = TemporaryDirectory(
                    prefix="remoteobj-", dir=options.workdirs_in, ignore_cleanup_errors=True
                )
                folder = self._workdir.name
                environ |= dict.fromkeys(["TMPDIR", "TEMP", "TMP"], folder)
            self._process = process = subprocess.Popen(
                [python, *interpreter.command(child.__name__, read)],
                stdin=subprocess.DEVNULL,
                # With no console, as under pythonw, it would get a broken pipe.
                stdout=None if sys.__stdout__ else subprocess.DEVNULL,
                stderr=None if sys.__stderr__ else subprocess.DEVNULL,
                env=environ,
                cwd=folder,
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Which Ctrl-C passes by.
            )
            self.read_fd.process = process._handle  # type: ignore[attr-defined]
            self._job.add(process._handle)  # type: ignore[attr-defined]
        except BaseException:
            if process:
                process.kill()
                process.wait()
            self._job.close()
            raise

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def interrupt(self) -> None:
        self._control.must_close[0] = 1
        set_event(self._control.event)

    def cancel(self, call_id: int, decide: Callable[[], bool]) -> None:
        if self.last_sent - self.last_read >= child.MOST_CANCELS:
            return
        event = self._control.event
        with self._cancels.posting(call_id):
            if decide():
                set_event(event)

    def posts(self) -> CancelWriter | None:
        has_room = self.last_sent - self.last_read < child.MOST_CANCELS // 2
        return self._cancels if has_room else None

    def last_begun(self) -> int:
        return self._cancels.last_begun()

    def kill(self) -> None:
        self._job.terminate(_KILLED)

    def exit_info(self) -> ExitInfo:
        code = self._process.poll()
        if code is None or code == _KILLED:
            return ExitInfo("was killed", code)
        if 0xC0000000 <= code < 0xD0000000:
            return ExitInfo(f"crashed with code 0x{code:X}", code, _CRASHES.get(code, ""))
        return ExitInfo(f"exited with code {code}", code)

    def release(self) -> None:
        if "_process" in vars(self):
            self._job.close()
            with suppress(subprocess.TimeoutExpired):  # Until then it holds its files open.
                self._process.wait(1)
            if self._workdir:
                self._workdir.cleanup()
            super().release()
            del self._process, self._control, self._cancels, self._start
