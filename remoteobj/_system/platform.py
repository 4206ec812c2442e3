"""Tells which operating system this is. Every Linux-only call is guarded by `on_linux`."""

from __future__ import annotations

import os
import sys

# The older releases of gVisor do not give their name, but they all claim this date of building.
_OLD_GVISOR_VERSION = "#1 SMP Sun Jan 10 15:06:54 PST 2016"


def on_linux() -> bool:
    """Whether Linux's own system calls may be used."""
    # The variable lets the tests run the portable fallbacks, in the workers too.
    return sys.platform == "linux" and "_REMOTEOBJ_PORTABLE" not in os.environ


def require_posix() -> None:
    """Raise NotImplementedError on a system that cannot fork."""
    if not hasattr(os, "fork"):
        raise NotImplementedError(
            f"remoteobj's workers need Windows or a POSIX system, and this is {sys.platform}. "
            "Elsewhere, use Linux or WSL; LocalProxy and SyncBatch need no workers."
        )


def is_gvisor() -> bool:
    """Whether the kernel is gVisor, a sandbox that imitates only a part of Linux."""
    system = os.uname()
    return "gvisor" in system.release or system.version == _OLD_GVISOR_VERSION
