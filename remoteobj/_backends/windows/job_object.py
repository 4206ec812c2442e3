"""Windows' Job Objects, by which a worker and all that it starts end together with the caller.

The standard library has no interface to them, so this module calls kernel32 through `ctypes`.
"""

import sys

assert sys.platform == "win32"

import _winapi
import ctypes
from ctypes import c_int64, c_size_t, c_uint64, wintypes
from typing import Any

_EXTENDED_LIMIT_INFORMATION = 9  # JobObjectExtendedLimitInformation
_KILL_ON_JOB_CLOSE = 0x2000  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE


class _ExtendedLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with the fields that stay 0 lumped together."""

    _fields_ = (
        ("time_limits", c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set_limits", c_size_t * 2),
        ("process_limit", wintypes.DWORD),
        ("affinity", c_size_t),
        ("scheduling", wintypes.DWORD * 2),
        ("io_counters", c_uint64 * 6),
        ("memory_limits", c_size_t * 4),
    )


def _function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of kernel32 with these types, which raises OSError when it fails."""

    def check(value: Any, *_: Any) -> Any:
        if not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = getattr(ctypes.WinDLL("kernel32", use_last_error=True), name)
    function.restype = result
    function.argtypes = arguments
    function.errcheck = check
    return function


_HANDLE = wintypes.HANDLE
_BOOL = wintypes.BOOL
_POINTER = wintypes.LPVOID

_create = _function("CreateJobObjectW", _HANDLE, _POINTER, wintypes.LPCWSTR)
_set_limits = _function(
    "SetInformationJobObject", _BOOL, _HANDLE, ctypes.c_int, _POINTER, wintypes.DWORD
)
_assign = _function("AssignProcessToJobObject", _BOOL, _HANDLE, _HANDLE)
_terminate = _function("TerminateJobObject", _BOOL, _HANDLE, wintypes.UINT)


class JobObject:
    """A group of processes that end, with all that they have started, when the group is closed.

    No child inherits the handle, so the group is also closed when this process dies.
    """

    def __init__(self) -> None:
        self._handle: int | None = _create(None, None)
        limits = _ExtendedLimits(flags=_KILL_ON_JOB_CLOSE)
        _set_limits(
            self._handle, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
        )

    def add(self, process_handle: int) -> None:
        _assign(self._handle, process_handle)

    def terminate(self, exitcode: int) -> None:
        if self._handle is not None:
            _terminate(self._handle, exitcode)

    def close(self) -> None:
        # Ctrl-C: the handle is forgotten first, so that it can never be closed twice.
        handle = self._handle
        self._handle = None
        if handle is not None:
            _winapi.CloseHandle(handle)
