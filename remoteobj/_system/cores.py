"""Counts the cores that this process can keep busy.

`os.cpu_count` counts the whole machine. A scheduler may allow a process only some cores. Docker and
Kubernetes let a container see every core, but limit it by a quota of CPU time, which this module
reads from the files of the process's control groups (cgroups).
"""

from __future__ import annotations

import math
import os
from contextlib import suppress

from remoteobj._system.platform import on_linux

_MEMBERSHIPS = "/proc/self/cgroup"
_ROOT = "/sys/fs/cgroup"
# In each version of cgroups, the files that give the allowed time and then its period.
_VERSION_1_FILES = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
_VERSION_2_FILES = ["cpu.max"]


def usable_cores() -> int:
    """How many cores this process can keep busy. A quota for part of a core counts as one."""
    if not on_linux():
        return os.cpu_count() or 1
    allowed_cores = len(os.sched_getaffinity(0))
    return math.ceil(min(allowed_cores, _cpu_quota()))


def is_limited_by_quota() -> bool:
    """Whether the quota is too small to use all the cores on which this process may run."""
    return on_linux() and _cpu_quota() < len(os.sched_getaffinity(0))


def _cpu_quota() -> float:
    """The smallest quota of any of this process's control groups, in cores. It may be infinite."""
    quota = math.inf
    with suppress(OSError, ValueError):
        for line in _read(_MEMBERSHIPS).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:  # Only version 2 names no controllers.
                quota = min(quota, _smallest_quota(_ROOT, group, _VERSION_2_FILES))
            elif "cpu" in controllers.split(","):
                for folder in {"cpu", controllers}:  # Systems mount it under either name.
                    root = f"{_ROOT}/{folder}"
                    quota = min(quota, _smallest_quota(root, group, _VERSION_1_FILES))
    return quota


def _smallest_quota(root: str, group: str, files: list[str]) -> float:
    """The smallest quota of `group` and of the groups above it.

    Missing folders are skipped, because a container may see its own group as the root.
    """
    quota = math.inf
    names = group.rstrip("/").split("/")
    for depth in range(len(names)):
        folder = root + "/".join(names[: depth + 1])
        with suppress(OSError, ValueError):  # With no limit, the allowed time is "max" or -1.
            text = " ".join(_read(f"{folder}/{file}") for file in files)
            allowed, period = [int(word) for word in text.split()]
            if allowed > 0 and period > 0:
                quota = min(quota, allowed / period)
    return quota


def _read(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())
