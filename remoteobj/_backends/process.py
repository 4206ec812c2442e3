"""`ProcessBackend`: the settings of local workers."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from remoteobj._backends.interpreter import this_interpreter
from remoteobj._backends.launch_options import LaunchOptions
from remoteobj._backends.other_python import OtherPython
from remoteobj._inherit import nesting
from remoteobj._system.cores import usable_cores
from remoteobj._system.platform import require_posix
from remoteobj._wire import foreign
from remoteobj._workers.backend import Backend, Factory, Launcher, out_of_descriptors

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


class ProcessBackend(Backend):
    """Runs workers as processes on this machine. This is the default backend.

    Args:
        start: `"fresh"` forks them from a clean interpreter. `"fork"` forks them from the caller,
            so factories need not be picklable; that is unsafe once the caller has started threads.
        environ: Environment variables to add.
        initializer: A function that runs in each worker before its factory.
        start_timeout: Seconds within which a worker must be built, or it is killed.
        python: Another Python to run them in: its executable, or the folder of a virtualenv or
            conda environment. They have its packages and your script's folder, and none of yours.
        workdir: `True`, or a folder to start from, gives each worker a private working and
            temporary folder. It is copied with each snapshot or clone, and removed at the end.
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
        self._environ = dict(environ or {})
        if not all(isinstance(text, str) for item in self._environ.items() for text in item):
            raise TypeError(f"environ must map strings to strings, not {environ!r}")
        fold = str.upper if sys.platform == "win32" else str  # As `os.environ` does.
        self._environ = {fold(name): value for name, value in self._environ.items()}
        self._has_workdir = workdir is not None and workdir is not False
        self._template = _check_template(workdir) if self._has_workdir else None
        self._python: OtherPython | None = None
        if python is not None:
            if start == "fork":
                raise ValueError('start="fork" copies this Python, so it cannot go with python=')
            self._python, self._is_callers_python = OtherPython(python, self._environ), False

    def _check_batch(self, use_caller: bool) -> None:
        if self._python and use_caller:
            raise ValueError(
                "use_caller=True would run some envs in this Python, so it cannot go with python="
            )
        if self._python:
            self._python.check_numpy(self._start_timeout)

    def _check_room(self, workers: int) -> None:
        if sys.platform == "win32":  # It sets no limit of its own.
            return
        require_posix()
        if 2 * workers > os.sysconf("SC_OPEN_MAX"):
            raise out_of_descriptors(workers)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limits = {"its memory": memory // _WORKER_BYTES, "ulimit -u": os.sysconf("SC_CHILD_MAX")}
        for name, limit in limits.items():
            if 0 < limit < workers:
                raise OSError(
                    f"this system cannot run {workers} workers: {name} allows at most {limit}. "
                    'Pass a smaller workers=, such as "auto"'
                )

    def _launch(self, factories: Sequence[Factory], caller_works: bool) -> Launcher:
        busy, other = len(factories) + caller_works, self._python
        interpreter, environ = this_interpreter(), self._worker_environ(busy)
        if other:
            interpreter, environ = other.interpreter(), other.activate(environ)
            foreign.translate_from_now_on()
        first = filter(None, self._environ.get("PYTHONPATH", "").split(os.pathsep))
        folders = [*first, *interpreter.folders]
        if self._has_workdir:
            folders = list(map(os.path.abspath, folders))
            if paths := environ.get("PYTHONPATH"):  # For the programs that it runs.
                environ["PYTHONPATH"] = os.pathsep.join(
                    map(os.path.abspath, paths.split(os.pathsep))
                )
        options = LaunchOptions(
            forks_caller=self._start == "fork",
            interpreter=interpreter._replace(folders=folders),
            other_version=other.version if other else None,
            environ=environ,
            users_variables=[k for k, v in self._environ.items() if os.environ.get(k) != v],
            initializer=self._initializer,
            start_timeout=self._start_timeout,
            # With more workers than cores, a spinning caller holds up those that wait for a turn.
            has_enough_cores=busy <= usable_cores(),
            workdirs_in=self._place_for_workdirs() if self._has_workdir else None,
            template=self._template,
        )
        if sys.platform == "win32":
            from remoteobj._backends.windows.launcher import WindowsLauncher

            return WindowsLauncher(factories, options)
        require_posix()
        from remoteobj._backends.posix.launcher import ProcessLauncher

        return ProcessLauncher(factories, options)

    def _place_for_workdirs(self) -> str:
        place = os.path.realpath(self._environ.get("TMPDIR") or tempfile.gettempdir())
        if self._template and Path(place).is_relative_to(self._template):
            raise ValueError(
                f"workdir={self._template!r} holds the temporary folder, {place}, and so its own "
                "copies. Pass a folder with only the files that an env starts with"
            )
        return place

    def _worker_environ(self, workers: int) -> dict[str, str]:
        environ = {k: v for k, v in os.environ.items() if not k.startswith(_MPI_PREFIXES)}
        environ |= self._environ
        if self._start == "fresh":  # A fork does not import the caller's modules again.
            environ[nesting.VARIABLE] = nesting.origins_for_workers()
        # The other libraries fall back on OMP_NUM_THREADS, so a user's value must stand alone.
        if "OMP_NUM_THREADS" not in environ:
            for name in _THREAD_VARIABLES:
                environ.setdefault(name, str(max(1, usable_cores() // workers)))
        return environ


def _check_template(workdir: object) -> str | None:
    if workdir is True:
        return None
    if not isinstance(workdir, str | os.PathLike):
        raise TypeError(f"workdir must be True, or the path of a folder to start from: {workdir!r}")
    if not os.path.isdir(path := os.path.expanduser(workdir)):
        raise FileNotFoundError(f"workdir={os.fspath(workdir)!r} is no folder to start from")
    return str(os.path.realpath(path))
