"""Makes `breakpoint()` work in a worker, which has no terminal of its own.

The worker runs pdb. Whenever pdb wants a line of input, the worker asks the caller, which shows
what pdb has written since the last time, and answers with the line that the user types.
"""

import pdb
import sys
from types import FrameType
from typing import Any

from remoteobj._host.borrowed import CONSOLE, LoanHandle
from remoteobj._host.caller import CallerLine
from remoteobj._host.host import Host
from remoteobj._host.running import running


def stop_at(frame: FrameType) -> None:
    """Open pdb at `frame`."""
    host = running.host
    if not isinstance(host, Host) or host.caller is None:
        print("breakpoint() works only in the thread that runs commands", file=sys.stderr)
        return
    console: Any = _Console(host, host.caller)
    debugger = pdb.Pdb(stdin=console, stdout=console, skip=["remoteobj.*"], nosigint=True)
    debugger.set_trace(frame)


class _Console:
    """Serves as both the input and the output of pdb."""

    def __init__(self, host: Host, caller: CallerLine) -> None:
        self._host = host
        self._caller = caller
        self._unsent: list[str] = []

    def write(self, text: str) -> None:
        self._unsent.append(text)

    def flush(self) -> None:
        """Do nothing, because the text goes out with the next `readline`."""

    def readline(self) -> Any:
        text = "".join(self._unsent)
        self._unsent.clear()
        console = LoanHandle(self._caller, self._caller.loan_scope, CONSOLE)
        try:
            return console.ask(None, (text,), {})
        finally:
            # If a background task has stopped here, the wait may have read commands from the
            # channel. The idle loop watches only the channel, so it would never notice them.
            if self._caller.commands and self._host.loop:
                self._host.loop.stop_idling()
