"""`RayBackend`, which runs each worker as a Ray actor.

Ray places the actors and carries the packets: each command is one call of the actor's `answer`
method. Everything else is the same code as for local workers, except that there is no shared memory
and no way to interrupt a command.
"""

import atexit
import os
import stat
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from remoteobj._host.host import Host
from remoteobj._inherit.bootstrap import Bootstraps
from remoteobj._logs.capture import LogCapture
from remoteobj._system import exiting
from remoteobj._system.descriptors import pipe
from remoteobj._system.poll import FdPoller
from remoteobj._system.processes import after_fork
from remoteobj._wire.channel import Deliver
from remoteobj._wire.serialize import Bundle, Packet, Sealed, reopen, seal
from remoteobj._workers.backend import Backend, ExitInfo, Factory, Launcher, Transport, exit_hooks

# No CPU is reserved, so that more envs than CPUs still start.
_DEFAULT_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
# These options would make Ray refuse commands, or run them out of order, twice, on an actor that
# has no object, or after the caller is gone.
_REFUSED_OPTIONS = {
    "allow_out_of_order_execution",
    "concurrency_groups",
    "get_if_exists",
    "lifetime",
    "max_concurrency",
    "max_pending_calls",
    "max_restarts",
    "max_task_retries",
    "name",
}
_LAST_STANDARD_FD = 2
_WAKEUP_BYTES = 4096  # How many wake-ups are cleared from the pipe at once.


class RayBackend(Backend):
    """Runs workers as Ray actors, in the current Ray session or else in a new local one.

    Args:
        initializer: A function that runs in each actor before its factory.
        start_timeout: Seconds within which an actor must be placed and built, or it is killed.
            `None` means no limit.
        **actor_options: Ray's options for each actor, such as `num_cpus`, `num_gpus`, `resources`,
            `runtime_env` and `scheduling_strategy`.
    """

    _can_interrupt = False

    def __init__(
        self,
        *,
        initializer: Callable[[], object] | None = None,
        start_timeout: float | None = 300.0,
        **actor_options: Any,
    ) -> None:
        super().__init__(initializer, start_timeout)
        if sys.platform == "win32":
            raise NotImplementedError("RayBackend does not run on Windows; use it from WSL")
        _import_ray()
        refused = sorted(_REFUSED_OPTIONS.intersection(actor_options))
        if refused:
            raise ValueError(
                f"RayBackend cannot take {refused}: remoteobj runs each actor's commands in order, "
                "and restarts and ends the actors itself. "
                'To survive crashes, pass on_crash="restart".'
            )
        self._options = _DEFAULT_OPTIONS | actor_options

    def _launch(self, factories: Sequence[Factory], caller_works: bool) -> Launcher:
        return _RayLauncher(Bootstraps(factories, self._initializer), self._options)


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ImportError("RayBackend needs Ray, which the extra `ray` installs") from error
    return ray


class _Actor:
    """The worker's end. Ray makes one instance of this class in each actor's process."""

    def __init__(self) -> None:
        self._host = Host(LogCapture())
        self._is_new = True

    def answer(self, request: bytes | Sealed) -> bytes | Sealed:
        """Run one command. The first call after the object has been closed ends the actor."""
        if self._is_new:  # Only now is the caller's connection among the sockets.
            self._is_new = False
            _keep_sockets_from_children()
        if self._host.finished:
            # Let the object's threads finish first, as they would at the end of a program.
            exiting.join_threads()
            _import_ray().actor.exit_actor()
        return _for_ray(self._host.answer(_from_ray(request)))


def _keep_sockets_from_children() -> None:
    """Ray learns of an actor's death when its sockets close, so no child may hold them open."""
    inodes = {}  # By descriptor. They show later whether a number still stands for the same socket.
    for name in os.listdir("/dev/fd"):
        fd = int(name)
        if fd <= _LAST_STANDARD_FD:
            continue
        with suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode):
                os.set_inheritable(fd, False)
                inodes[fd] = status.st_ino

    def close_sockets() -> None:
        for fd, inode in inodes.items():
            with suppress(OSError):
                if os.fstat(fd).st_ino == inode:
                    os.close(fd)

    after_fork(close_sockets)


def _for_ray(packet: Packet) -> bytes | Sealed:
    """Put a packet in a form that Ray can carry. Ray passes bytes on, and pickles a tuple."""
    return seal(packet) if isinstance(packet, Bundle) else bytes(packet)


def _from_ray(message: bytes | Sealed) -> Packet:
    return message if isinstance(message, bytes) else reopen(message)


class _RayLauncher(Launcher):
    """Starts the actors of one group, and a Ray session if there is none yet."""

    def __init__(self, bootstraps: Bootstraps, options: dict[str, Any]) -> None:
        self._bootstraps = bootstraps
        self._options = options
        self._ray = _import_ray()
        self._actor_class = self._ray.remote(_Actor).options(**options)
        if not self._ray.is_initialized():
            self._ray.init()
        # The last exit hook to be registered runs first. Ours must close the objects before Ray's
        # hook shuts Ray down.
        for hook in exit_hooks:
            atexit.unregister(hook)
            atexit.register(hook)

    def bootstrap(self, index: int) -> Factory:
        return self._bootstraps.for_worker(index)

    def start(self) -> "_RayTransport":
        return _RayTransport(self._ray, self._actor_class.remote())

    def slow_start_advice(self) -> str:
        resources = self._ray.available_resources()
        free = {name: amount for name, amount in resources.items() if "node:" not in name}
        return (
            f"Each actor asked for {self._options}, and the cluster has {free} free. Ask for "
            "less, add nodes, or pass a longer RayBackend(start_timeout=...)."
        )


class _SentCommand(NamedTuple):
    """A command whose reply has not been delivered yet."""

    call_id: int
    outcome: list[Any]  # Empty until Ray's thread appends the reply, or an exception.
    reference: Any  # Ray keeps the reply only while its `ObjectRef` is alive.


class _RayTransport(Transport):
    """The link to one actor.

    Ray reports each reply on a thread of its own. That thread stores the reply and writes to a
    pipe, so the core can wait for a descriptor as it does for a local worker.

    Nothing can be cancelled: Ray cannot interrupt a running method, nor say at once whether it has
    dropped a queued one.
    """

    poller = FdPoller(0)

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray = ray
        self._actor = actor
        self._sent: deque[_SentCommand] = deque()
        self._cause = "it was killed"  # Why the actor was lost.
        self._killed = False
        self.last_sent = 0
        self.backlog = deque()  # Always empty, because Ray takes each packet at once.
        self._wakeup_reader, self._wakeup_writer = pipe()
        self.read_fd = self._wakeup_reader.fileno()
        self.write_fd = self._wakeup_writer.fileno()
        for fd in self.read_fd, self.write_fd:
            os.set_blocking(fd, False)

    def send(self, call_id: int, packet: Packet) -> None:
        if self.has_ended():
            self.last_sent = call_id
            return
        reference = self._actor.answer.remote(_for_ray(packet))
        command = _SentCommand(call_id, outcome=[], reference=reference)
        # Ctrl-C: `reference.future()` does the same, but takes a lock that could be left held.
        reference._on_completed(partial(self._on_completed, command.outcome))
        # Ctrl-C: no call may come between these lines, or the core would wait for a lost reply.
        self.last_sent = call_id
        self._sent.append(command)

    def _on_completed(self, outcome: list[Any], result: Any) -> None:
        """Runs on Ray's thread."""
        outcome.append(result)
        self._wake()

    def _wake(self) -> None:
        with suppress(OSError, ValueError):  # The pipe may be closed by now.
            self._wakeup_writer.write(b"!")

    def exchange(self, deliver: Deliver) -> bool:
        self._wakeup_reader.read(_WAKEUP_BYTES)
        moved = False
        while self._sent and self._sent[0].outcome:
            command = self._sent[0]
            (result,) = command.outcome
            if isinstance(result, BaseException):
                self._cause = " ".join(str(result).split())
                self.kill()
                raise EOFError
            # Ctrl-C: the command is removed only after its reply has been delivered.
            deliver(command.call_id, _from_ray(result))
            self._sent.popleft()
            moved = True
        return moved

    def has_ended(self) -> bool:
        return self._killed or not self._ray.is_initialized()

    def kill(self) -> None:
        if not self.has_ended():
            # Ray raises these for an actor of a session that has since been shut down.
            with suppress(self._ray.exceptions.RayError, ValueError):
                self._ray.kill(self._actor)
        self._killed = True
        self._wake()

    def exit_info(self) -> ExitInfo:
        cause = self._cause if self._ray.is_initialized() else "Ray was shut down"
        return ExitInfo("was lost", reason=cause.rstrip("."), loses_replies=True)

    def release(self) -> None:
        self._sent.clear()
        self._wakeup_reader.close()
        self._wakeup_writer.close()
