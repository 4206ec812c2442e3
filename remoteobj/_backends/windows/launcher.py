"""The caller's side of workers on Windows: starting each as a new interpreter, and ending it.

The docstring of this package explains the design.
"""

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
from remoteobj._backends.windows.job_object import JobObject
from remoteobj._backends.windows.waiting import EventPoller, set_event
from remoteobj._host.cancels import CancelWriter
from remoteobj._inherit.bootstrap import Bootstraps
from remoteobj._workers.backend import ExitInfo, Factory, Launcher, Transport

_KILLED = 0x10000  # The exit code that `multiprocessing` gives a process that it ends.
_EXIT_SECONDS = 1.0  # How long a killed worker may take to let go of its files.
_CRASH_CODES = range(0xC0000000, 0xD0000000)  # The status codes that Windows counts as errors.
_CRASHES = {
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "an abort",
}


def _new_name() -> str:
    return f"remoteobj-{uuid.uuid4().hex}"


class _NamedMemory:
    """Shared `Memory` that has a section for each offset, because a section cannot grow."""

    def __init__(self) -> None:
        self._name = _new_name()

    def map(self, offset: int, size: int) -> Any:
        return section(f"{self._name}-{offset}", size)


class WindowsLauncher(Launcher):
    """Starts the workers of one group. They cannot be copied, because Windows cannot fork."""

    def __init__(self, factories: Sequence[Factory], options: LaunchOptions) -> None:
        # The rings need 64-bit stores that other cores see in order.
        platform = sysconfig.get_platform()
        if platform != "win-amd64":
            raise NotImplementedError(f"on Windows, workers need an x86-64 Python, not {platform}")
        if getattr(sys, "frozen", False):  # Each worker would run the whole program again.
            raise NotImplementedError("a frozen program has no interpreter to start workers with")
        self._bootstraps = Bootstraps(
            factories, options.initializer, None, options.other_version, options.users_variables
        )
        self.memory = _NamedMemory()
        self._options = options
        self._folder = os.getcwd()  # A restarted worker starts here too.

    def bootstrap(self, index: int) -> Factory:
        return self._options.with_template(self._bootstraps.for_worker(index))

    def start(self) -> "_WindowsTransport":
        folder = self._folder if os.path.isdir(self._folder) else None
        return _WindowsTransport(self._options, folder)


class _WindowsTransport(RingChannel, Transport):
    """Starts one worker in the working folder `folder`, and is the link to that worker."""

    def __init__(self, options: LaunchOptions, folder: str | None) -> None:
        name = _new_name()
        super().__init__(name, ours="caller", theirs="worker")
        self.poller = EventPoller()
        self._control = child.Control(name)
        self._job_object = JobObject()
        numbers = self._control.cancels
        self._cancels = CancelWriter(numbers.__setitem__, numbers.__getitem__, child.MOST_CANCELS)
        self._workdir: TemporaryDirectory[str] | None = None

        # The worker reads its start data from a section, which we must keep open for that.
        interpreter = options.interpreter
        data = interpreter.start_data((name, os.getpid()))
        self._start_data = section(f"{name}-start", len(data))
        self._start_data[:] = data
        read_data = f"import mmap; data = mmap.mmap(-1, {len(data)}, tagname='{name}-start')"

        # A virtual environment's python.exe only starts the real Python, which might then be
        # outside our Job Object. So start the real one, with the variable that it would be given.
        python = interpreter.base_executable
        environ = dict(options.environ)
        if os.path.normcase(python) != os.path.normcase(interpreter.executable):
            environ["__PYVENV_LAUNCHER__"] = interpreter.executable
        command = [python, *interpreter.command(child.__name__, read_data)]

        process = None
        try:
            if options.workdirs_in:
                self._workdir = TemporaryDirectory(
                    prefix="remoteobj-", dir=options.workdirs_in, ignore_cleanup_errors=True
                )
                folder = self._workdir.name
                environ |= dict.fromkeys(["TMPDIR", "TEMP", "TMP"], folder)
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                # With no console, as under pythonw, the worker would get a broken pipe.
                stdout=None if sys.__stdout__ else subprocess.DEVNULL,
                stderr=None if sys.__stderr__ else subprocess.DEVNULL,
                env=environ,
                cwd=folder,
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Ctrl-C does not reach it.
            )
            self._process = process
            self.read_fd.process = process._handle  # type: ignore[attr-defined]
            self._job_object.add(process._handle)  # type: ignore[attr-defined]
        except BaseException:
            if process:
                process.kill()
                process.wait()
            self._job_object.close()
            raise

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def interrupt(self) -> None:
        self._control.must_close[0] = 1
        set_event(self._control.event)

    def cancel(self, call_id: int, decide: Callable[[], bool]) -> None:
        if self.last_sent - self.last_read >= child.MOST_CANCELS:
            return  # The ring of cancels might overflow.
        event = self._control.event  # Now, because `decide` may release this transport.
        with self._cancels.requesting(call_id):
            if decide():
                set_event(event)

    def cancel_writer(self) -> CancelWriter | None:
        has_room = self.last_sent - self.last_read < child.MOST_CANCELS // 2
        return self._cancels if has_room else None

    def last_begun(self) -> int:
        return self._cancels.last_begun()

    def kill(self) -> None:
        self._job_object.terminate(_KILLED)

    def exit_info(self) -> ExitInfo:
        code = self._process.poll()
        if code is None or code == _KILLED:
            return ExitInfo("was killed", code)
        if code in _CRASH_CODES:
            return ExitInfo(f"crashed with code 0x{code:X}", code, _CRASHES.get(code, ""))
        return ExitInfo(f"exited with code {code}", code)

    def release(self) -> None:
        if not hasattr(self, "_process"):  # It has been released already.
            return
        self._job_object.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        if self._workdir:
            self._workdir.cleanup()
        super().release()
        # Each of these closes its handles once no other thread is using it.
        del self._process, self._control, self._cancels, self._start_data
