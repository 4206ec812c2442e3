"""Showing one folder in place of another, to this process and its descendants alone. Linux only."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from remoteobj._system import platform

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE, _DETACH = 0x1000, 0x4000, 0x80000, 0x2
_CAPABILITIES_VERSION = 0x20080522
_APPARMOR_SWITCH = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
_DOCKER_OPTIONS = "--security-opt seccomp=unconfined --security-opt apparmor=unconfined"
_libc = ctypes.CDLL(None, use_errno=True)


class Overlay:
    """A fork of a process that has called `show` may call it again, to any depth."""

    def __init__(self, place: str) -> None:
        self._place, self._is_mounted, self._has_own_users = os.fsencode(place), False, False

    def show(self, folder: str) -> None:
        """The process must have one thread. Raises OSError where the system does not allow it."""
        self._use_privileges(True)
        if _libc.unshare(_NEW_MOUNTS):
            self._unshare_users()  # Only if need be, for these nest no more than 32 deep.
        _call("mount", None, b"/", None, ctypes.c_ulong(_RECURSIVE | _SLAVE), None)
        self.hide()
        _call("mount", os.fsencode(folder), self._place, None, ctypes.c_ulong(_BIND), None)
        self._is_mounted = True
        self._use_privileges(False)

    def hide(self) -> None:
        if self._is_mounted:
            self._use_privileges(True)
            _call("umount2", self._place, _DETACH)
            self._is_mounted = False

    def _unshare_users(self) -> None:
        user, group = os.geteuid(), os.getegid()
        _call("unshare", _NEW_USERS | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        self._has_own_users = True

    def _use_privileges(self, is_on: bool) -> None:
        """Those that a user namespace gives would let a copy ignore the modes of its files."""
        if self._has_own_users:
            header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION), (ctypes.c_uint32 * 6)()
            _call("capget", header, sets)
            for effective, permitted in (0, 1), (3, 4):
                sets[effective] = sets[permitted] if is_on else 0
            _call("capset", header, sets)


def explain_denial() -> str:
    """What keeps `Overlay.show` from working on this system, and how to allow it."""
    if platform.is_gvisor():
        return (
            "It runs under gVisor, whose older releases cannot set up a user namespace. Update "
            "gVisor, or run as root with CAP_SYS_ADMIN (in Docker, --cap-add SYS_ADMIN)"
        )
    if _apparmor_restricts_namespaces():
        program = os.path.realpath("/proc/self/exe")
        return (
            "AppArmor restricts unprivileged user namespaces here, as it does by default on "
            f"Ubuntu 24.04. Give {program} an AppArmor profile with the rule `userns,`, or run "
            "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. A Docker container "
            f"also needs {_DOCKER_OPTIONS}"
        )
    return f"Allow user namespaces, as Docker does with {_DOCKER_OPTIONS}"


def _apparmor_restricts_namespaces() -> bool:
    with suppress(OSError), open(_APPARMOR_SWITCH) as switch:
        return switch.read().strip() == "1"
    return False


def _call(name: str, *arguments: Any) -> None:
    if getattr(_libc, name)(*arguments):
        raise OSError(number := ctypes.get_errno(), f"{name}: {os.strerror(number)}")
