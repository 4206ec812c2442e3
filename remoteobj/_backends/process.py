"""`ProcessBackend`, which runs workers as processes on this machine.

This module checks the user's settings, and works out the interpreter and the environment variables
for each group of workers. The launcher in `posix/` or `windows/` then starts the processes.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from remoteobj._backends.interpreter import Interpreter, this_interpreter
from remoteobj._backends.launch_options import LaunchOptions
from remoteobj._backends.other_python import OtherPython
from remoteobj._inherit import nesting
from remoteobj._system.cores import usable_cores
from remoteobj._system.platform import require_posix
from remoteobj._wire import foreign
from remoteobj._workers.backend import Backend, Factory, Launcher, out_of_descriptors

# These set the sizes of numerical libraries' thread pools.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# A worker that sees these takes itself for a rank of the caller's MPI job, and hangs.
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
_WORKER_BYTES = 2 * 2**20  # Less than even an idle worker takes.
_DESCRIPTORS_PER_WORKER = 2  # The caller has a pipe to each worker, and a pipe from it.


class ProcessBackend(Backend):
    """Runs workers as processes on this machine. This is the default backend.

    Args:
        start: `"fresh"` forks workers from a clean interpreter. `"fork"` forks them from the
            caller, so factories need not be picklable, but is unsafe once the caller has started
            threads.
        environ: Environment variables to add in the workers.
        initializer: A function that runs in each worker before its factory.
        start_timeout: Seconds within which a worker must be built, or it is killed. `None` means
            no limit.
        python: Another Python to run the workers in: its executable, or the folder of a virtualenv
            or conda environment. The workers can import that Python's packages and the modules in
            your script's folder, but none of your own packages.
        workdir: `True`, or a folder to start from, gives each worker a private working and
            temporary folder. That folder is copied with each snapshot or clone, and removed at the
            end.
    """

    def __init__(
        self,
        *,
        start: Literal["fresh", "fork"] = "fresh",
        environ: Mapping[str, str] | None = None,
        initializer: Callable[[], object] | None = None,
        start_timeout: float | None = 300.0,
        python: str | os.PathLike[str] | None = None,
        workdir: bool | str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(initializer, start_timeout)
        if start not in ("fresh", "fork"):
            raise ValueError(f'start must be "fresh" or "fork", not {start!r}')
        if start == "fork" and sys.platform == "win32":
            raise ValueError('Windows cannot fork a process: leave start="fork" out')
        self._start = start
        self._environ = _check_environ(environ)
        self._has_workdir = workdir is not None and workdir is not False
        self._template = _check_template(workdir) if self._has_workdir else None
        self._python: OtherPython | None = None
        if python is not None:
            if start == "fork":
                raise ValueError('start="fork" copies this Python, so it cannot go with python=')
            self._python = OtherPython(python, self._environ)
            self._is_callers_python = False

    def _check_batch(self, use_caller: bool) -> None:
        if not self._python:
            return
        if use_caller:
            raise ValueError(
                "use_caller=True would run some envs in this Python, so it cannot go with python="
            )
        self._python.check_numpy(self._start_timeout)

    def _check_room(self, workers: int) -> None:
        if sys.platform == "win32":  # Windows sets no limit of its own.
            return
        require_posix()
        if _DESCRIPTORS_PER_WORKER * workers > os.sysconf("SC_OPEN_MAX"):
            raise out_of_descriptors(workers)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limits = {"its memory": memory // _WORKER_BYTES, "ulimit -u": os.sysconf("SC_CHILD_MAX")}
        for name, limit in limits.items():
            if 0 < limit < workers:  # `sysconf` gives -1 for no limit.
                raise OSError(
                    f"this system cannot run {workers} workers: {name} allows at most {limit}. "
                    'Pass a smaller workers=, such as "auto"'
                )

    def _launch(self, factories: Sequence[Factory], caller_works: bool) -> Launcher:
        options = self._launch_options(busy_processes=len(factories) + int(caller_works))
        # Each launcher can be imported only on its own system.
        if sys.platform == "win32":
            from remoteobj._backends.windows.launcher import WindowsLauncher

            return WindowsLauncher(factories, options)
        require_posix()
        from remoteobj._backends.posix.launcher import ProcessLauncher

        return ProcessLauncher(factories, options)

    def _launch_options(self, busy_processes: int) -> LaunchOptions:
        interpreter = self._worker_interpreter()
        environ = self._worker_environ(busy_processes)
        if self._python:
            foreign.translate_from_now_on()
        changed = [name for name, value in self._environ.items() if os.environ.get(name) != value]
        return LaunchOptions(
            forks_caller=self._start == "fork",
            interpreter=interpreter,
            other_version=self._python.version if self._python else None,
            environ=environ,
            users_variables=changed,
            initializer=self._initializer,
            start_timeout=self._start_timeout,
            # With too few cores, a caller that spins holds up the workers that wait for a core.
            has_enough_cores=busy_processes <= usable_cores(),
            workdirs_in=self._place_for_workdirs() if self._has_workdir else None,
            template=self._template,
        )

    def _worker_interpreter(self) -> Interpreter:
        interpreter = self._python.interpreter() if self._python else this_interpreter()
        # A worker's `sys.path` is replaced as it starts, so the user's PYTHONPATH is added here.
        added = self._environ.get("PYTHONPATH", "").split(os.pathsep)
        folders = [folder for folder in added if folder] + interpreter.folders
        if self._has_workdir:  # The worker will be in another folder.
            folders = [os.path.abspath(folder) for folder in folders]
        return interpreter._replace(folders=folders)

    def _worker_environ(self, busy_processes: int) -> dict[str, str]:
        environ = {
            name: value for name, value in os.environ.items() if not name.startswith(_MPI_PREFIXES)
        }
        environ |= self._environ
        if self._start == "fresh":  # A fork does not import the caller's modules again.
            environ[nesting.VARIABLE] = nesting.origins_for_workers()
        # The other libraries fall back on OMP_NUM_THREADS, so a user's value must stand alone.
        if "OMP_NUM_THREADS" not in environ:
            threads = max(1, usable_cores() // busy_processes)
            for name in _THREAD_VARIABLES:
                environ.setdefault(name, str(threads))
        if self._python:
            environ = self._python.activate(environ)
        if self._has_workdir and environ.get("PYTHONPATH"):
            # The programs that a worker runs will be in another folder too.
            folders = environ["PYTHONPATH"].split(os.pathsep)
            environ["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in folders)
        return environ

    def _place_for_workdirs(self) -> str:
        place = os.path.realpath(self._environ.get("TMPDIR") or tempfile.gettempdir())
        if self._template and Path(place).is_relative_to(self._template):
            raise ValueError(
                f"workdir={self._template!r} holds the temporary folder, {place}, and so its own "
                "copies. Pass a folder with only the files that an env starts with"
            )
        return place


def _check_environ(environ: Mapping[str, str] | None) -> dict[str, str]:
    """Check the user's `environ=`, and return a copy with names as `os.environ` spells them."""
    checked = {}
    for name, value in dict(environ or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"environ must map strings to strings, not {environ!r}")
        if sys.platform == "win32":
            name = name.upper()
        checked[name] = value
    return checked


def _check_template(workdir: object) -> str | None:
    """Check the user's `workdir=`, and return the real path of the folder to start from, if any."""
    if workdir is True:
        return None
    if not isinstance(workdir, str | os.PathLike):
        raise TypeError(f"workdir must be True, or the path of a folder to start from: {workdir!r}")
    path = os.path.expanduser(workdir)
    if not os.path.isdir(path):
        raise FileNotFoundError(f"workdir={os.fspath(workdir)!r} is no folder to start from")
    return str(os.path.realpath(path))
