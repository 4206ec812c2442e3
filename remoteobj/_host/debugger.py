"""`breakpoint()` in a worker: pdb, which talks through the caller's own input and output."""

import pdb
import sys
from types import FrameType, SimpleNamespace
from typing import Any

from remoteobj._host.borrowed import CONSOLE, ask
from remoteobj._host.running import running


def stop_at(frame: FrameType) -> None:
    if not ((host := running.host) and (caller := host.caller)):
        print("breakpoint() works only in the thread that runs commands", file=sys.stderr)
        return
    unsaid: list[str] = []

    def say_and_read() -> Any:
        text, unsaid[:] = "".join(unsaid), []
        try:
            return ask(caller, caller.term, CONSOLE, None, (text,), {})
        finally:
            if caller.requests and host.loop:
                host.loop.stop_idling()

    console: Any = SimpleNamespace(write=unsaid.append, flush=lambda: None, readline=say_and_read)
    pdb.Pdb(stdin=console, stdout=console, skip=["remoteobj.*"], nosigint=True).set_trace(frame)
