"""Shows one folder in place of another, to this process and its descendants alone. Linux only.

This is a bind mount in a new mount namespace. Making that namespace takes privileges. An ordinary
user gets them by first making a user namespace, in which the user keeps the same ids.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from remoteobj._system.platform import is_gvisor

# Constants from Linux's headers.
_CLONE_NEWNS = 0x20000  # A new mount namespace.
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_MNT_DETACH = 0x2
_LINUX_CAPABILITY_VERSION_3 = 0x20080522

_APPARMOR_SWITCH = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
_DOCKER_OPTIONS = "--security-opt seccomp=unconfined --security-opt apparmor=unconfined"

_libc = ctypes.CDLL(None, use_errno=True)


class _CapabilityHeader(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint32), ("pid", ctypes.c_int))


class _CapabilitySets(ctypes.Structure):
    """A bit for each of 32 capabilities. The kernel takes two of these structures."""

    _fields_ = (
        ("effective", ctypes.c_uint32),
        ("permitted", ctypes.c_uint32),
        ("inheritable", ctypes.c_uint32),
    )


class PrivateMount:
    """A folder, `mount_point`, at which this process can show itself another folder.

    A fork of a process that has called `show` may call it again, to any depth.
    """

    def __init__(self, mount_point: str) -> None:
        self._mount_point = os.fsencode(mount_point)
        self._is_mounted = False
        self._has_user_namespace = False

    def show(self, folder: str) -> None:
        """Show `folder` at the mount point. The process must have only one thread.

        Raises OSError if the system does not allow it, and `explain_denial` then says why.
        """
        self._set_privileges(enabled=True)
        if _libc.unshare(_CLONE_NEWNS) != 0:
            # Only if it is needed, because user namespaces nest no more than 32 deep.
            self._enter_user_namespace()
        # Keep our mounts from spreading to other processes, while theirs still reach us.
        _call("mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None)
        self.hide()  # A copy of a copy has inherited its source's mount.
        _call("mount", os.fsencode(folder), self._mount_point, None, ctypes.c_ulong(_MS_BIND), None)
        self._is_mounted = True
        self._set_privileges(enabled=False)

    def hide(self) -> None:
        """Show the real contents of the mount point again."""
        if self._is_mounted:
            self._set_privileges(enabled=True)
            _call("umount2", self._mount_point, _MNT_DETACH)
            self._is_mounted = False

    def _enter_user_namespace(self) -> None:
        """Make a user namespace with a mount namespace, and keep our user and group ids there."""
        user = os.geteuid()
        group = os.getegid()
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")  # Linux demands this before a `gid_map`.
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        self._has_user_namespace = True

    def _set_privileges(self, enabled: bool) -> None:
        """Switch the capabilities that our user namespace gives us on or off.

        They are off while the object runs, because they would let it ignore the modes of its files.
        """
        if not self._has_user_namespace:
            return
        header = _CapabilityHeader(version=_LINUX_CAPABILITY_VERSION_3)
        capabilities = (_CapabilitySets * 2)()
        _call("capget", ctypes.byref(header), capabilities)
        for sets in capabilities:
            sets.effective = sets.permitted if enabled else 0
        _call("capset", ctypes.byref(header), capabilities)


def explain_denial() -> str:
    """Say what keeps `PrivateMount.show` from working on this system, and how to allow it."""
    if is_gvisor():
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
    """Call a function of the C library that returns 0 on success, and raise OSError otherwise."""
    function = getattr(_libc, name)
    if function(*arguments) != 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{name}: {os.strerror(error_number)}")
