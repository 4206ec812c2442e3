"""Which `Host` is running a command in this thread, for code that the command cannot hand it to."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from remoteobj._host.host import Host


class _Running(threading.local):
    """Not a `ContextVar`: Python 3.11 crashes if a finalizer sets one while it is being set."""

    host: Host | None = None


running = _Running()
