"""A worker process: answers commands until it is closed or the caller is gone."""

import atexit
import os
import random
import signal
import sys
import traceback
from contextlib import suppress
from io import FileIO
from typing import Any, NoReturn

from remoteobj._backends.base import exit_hooks
from remoteobj._backends.posix import control, orphans
from remoteobj._host.host import Host, Interrupted
from remoteobj._wire.channel import Channel
from remoteobj._wire.poll import Poller
from remoteobj._wire.serialize import Packet
from remoteobj._wire.shm import SharedFile
from remoteobj._wire.system import after_fork

# Not SIGTERM, which must go on killing a worker outright. Windows has no workers.
INTERRUPT_SIGNAL = getattr(signal, "SIGUSR2", signal.SIGTERM)


def main(index: int, requests: int, replies: int, transfer: int, memory: int) -> NoReturn:
    supervisor, host, exitcode = os.getppid(), Host(), 0
    for fd in requests, replies, transfer, memory:
        os.set_inheritable(fd, False)
    control.claim_pid(SharedFile(transfer))
    regions = control.regions(SharedFile(transfer), index)
    channel = Channel(FileIO(requests, "r"), FileIO(replies, "w"), *regions)
    channel.copies_backlog = False  # A reply is written in full before the object runs again.
    SharedFile.inherited = SharedFile(memory)
    after_fork(channel.release)  # A fork made by the object must never answer for it.
    _start_afresh()

    def interrupt(*_: object) -> None:
        if not host.finished:
            host.finished = True
            raise Interrupted

    pid = os.getpid()
    try:
        try:
            signal.signal(INTERRUPT_SIGNAL, interrupt)
            _serve(channel, host)
        finally:
            host.finished = True
    except (EOFError, Interrupted):
        pass
    except BaseException:
        exitcode = 1
        traceback.print_exc()
    if os.getpid() == pid:
        _clean_up(host)
        if os.getppid() != supervisor:  # Then nobody else will end what we started.
            os.killpg(pid, signal.SIGKILL)
    os._exit(exitcode)


def _serve(channel: Channel, host: Host) -> None:
    poller = Poller(spins=True)

    def answer(call_id: int, request: Packet) -> None:
        channel.last_read = call_id
        channel.send(call_id, host.answer(request))
        # Blocking here cannot deadlock, because the caller never blocks on a write.
        while channel.backlog:
            poller.wait((), (channel.write_fd,), None)
            channel.flush()
        if host.finished:
            raise EOFError

    while True:
        poller.wait((channel.read_fd,), (), None)
        channel.exchange(answer)


def _start_afresh() -> None:
    """Drop what a fork would otherwise share with its parent and siblings."""
    atexit._clear()
    orphans.mark_descendants()
    signal.signal(signal.SIGINT, lambda *_: None)  # Unlike SIG_IGN, programs do not inherit this.
    random.seed()
    for module in "numpy.random", "torch.random":
        if module in sys.modules:
            sys.modules[module].seed()
    stdout: Any = sys.stdout
    with suppress(AttributeError, OSError, ValueError):
        stdout.reconfigure(line_buffering=True)


def _dismiss_children() -> None:
    """Or an exit handler, such as that of `multiprocessing`, would wait for them."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)


def _clean_up(host: Host) -> None:
    for step in (
        host.close,
        *exit_hooks,
        _dismiss_children,
        atexit._run_exitfuncs,
        control.flush_output,
    ):
        try:
            step()
        except BaseException:
            traceback.print_exc()
