"""Objects for proxies to hold, and ways for them to go wrong."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

SIGKILL = getattr(signal, "SIGKILL", 9)  # On Windows, the exit code.
LOCK = threading.Lock()


class Thing:
    def __init__(self, log=None):
        self.value = 0
        self.items = []
        self.inner = SimpleNamespace(deep=SimpleNamespace(level=1))
        self.log = log

    def echo(self, value=None):
        return value

    def arguments(self, /, *args, **kwargs):
        return args, kwargs

    def add(self, item):
        self.items.append(item)
        return len(self.items)

    def fail(self, error):
        raise error

    def sleep(self, seconds, value=None):
        time.sleep(seconds)
        return value

    def wait_for(self, path, value=None):
        wait_for(path)
        return value

    def close(self):
        if self.log:
            append_line(self.log, "closed")


def append_line(path, line):
    """Windows appends by a seek and a write, so two processes can overwrite each other."""
    with open(path, "a") as file:
        while sys.platform == "win32":
            import msvcrt

            os.lseek(file.fileno(), 2**30, os.SEEK_SET)  # Far from what a reader wants.
            with suppress(PermissionError):
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)  # Until it is closed.
                break
            time.sleep(0.001)
        file.write(f"{line}\n")


def wait_for(path):
    """Stay busy until the test creates `path`. `path.started` tells the test that we are."""
    Path(f"{path}.started").touch()
    while not os.path.exists(path):
        time.sleep(0.002)


def segfault(*_):
    import faulthandler

    faulthandler.disable()
    faulthandler._read_null()  # Not by ctypes, which catches that on Windows.


def exit_with_7(*_):
    os._exit(7)


def kill_self(*_):
    os.kill(os.getpid(), SIGKILL)


def hang(*_):
    time.sleep(1000)


def hang_ignoring_signals(*_):
    for name in {"SIGTERM", "SIGINT", "SIGIO"}.intersection(dir(signal)):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    time.sleep(1000)


def hang_holding_the_gil(*_):
    while True:
        sum(range(10**12))


def raise_(error):
    raise error


class FailsToLoad:
    def __init__(self, how):
        self.how = how

    def __reduce__(self):
        return self.how, ("no way",)


class Shell:
    """An action is a command."""

    def reset(self, seed=None, options=None):
        return "", {}

    def step(self, command):
        return self.run(command), 0.0, False, False, {}

    def run(self, command):
        return subprocess.check_output(command, shell=True, text=True).strip()
