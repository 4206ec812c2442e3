"""The quota of CPU time by which Docker and Kubernetes limit a container that sees every core."""

from __future__ import annotations

import math
import os
from contextlib import suppress

_MEMBERSHIPS = "/proc/self/cgroup"
_ROOT = "/sys/fs/cgroup"


def cpu_quota() -> float:
    """The smallest quota of this process's control group and of those above it, in cores."""
    quota = math.inf
    with suppress(OSError, ValueError):
        for line in _read(_MEMBERSHIPS).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:  # Version 2.
                quota = min(quota, _quota_in(_ROOT, group, ["cpu.max"]))
            elif "cpu" in controllers.split(","):
                files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
                for name in {"cpu", controllers}:
                    quota = min(quota, _quota_in(f"{_ROOT}/{name}", group, files))
    return quota


def _quota_in(root: str, group: str, files: list[str]) -> float:
    """`files` hold the allowed time and its period. A container may see its group as the root."""
    quota = math.inf
    names = group.rstrip("/").split("/")
    for depth in range(len(names)):
        folder = root + "/".join(names[: depth + 1])
        with suppress(OSError, ValueError):  # With no limit, the time is "max" or -1.
            text = " ".join(_read(f"{folder}/{file}") for file in files)
            allowed, period = map(int, text.split())
            if allowed > 0 and period > 0:
                quota = min(quota, allowed / period)
    return quota


def _read(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())
