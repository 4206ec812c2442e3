"""`RayBackend`: each worker is a Ray actor. Ray schedules them and carries the packets."""

import atexit
import os
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from remoteobj._host.host import Host
from remoteobj._inherit.bootstrap import Bootstraps
from remoteobj._logs.capture import LogCapture
from remoteobj._system.descriptors import pipe
from remoteobj._system.poll import FdPoller
from remoteobj._system.processes import after_fork
from remoteobj._wire.channel import Deliver
from remoteobj._wire.serialize import Bundle, Packet, Sealed, reopen, seal
from remoteobj._workers.backend import Backend, ExitInfo, Factory, Launcher, Transport, exit_hooks

# No CPU is reserved, so that more envs than CPUs still start.
_DEFAULT_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
# These would refuse commands, or run them out of order, twice, on an empty actor, or after the
# caller is gone.
_REFUSED_OPTIONS = {
    *("max_concurrency", "concurrency_groups", "allow_out_of_order_execution", "max_pending_calls"),
    *("max_restarts", "max_task_retries", "lifetime", "name", "get_if_exists"),
}


class RayBackend(Backend):
    """Runs workers as Ray actors, in the current Ray session or else in a new local one.

    Args:
        initializer: A function that runs in each actor before its factory.
        start_timeout: Seconds within which an actor must be placed and built, or it is killed.
        **actor_options: Ray's own, such as `num_cpus`, `num_gpus`, `resources`, `runtime_env` and
            `scheduling_strategy`.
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
        if refused := sorted(_REFUSED_OPTIONS.intersection(actor_options)):
            raise ValueError(
                f"RayBackend cannot take {refused}: remoteobj orders, restarts and ends its own "
                'actors. To survive crashes, pass on_crash="restart".'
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
    def __init__(self) -> None:
        self._host = Host(LogCapture())
        self._is_new = True

    def answer(self, request: bytes | Sealed) -> bytes | Sealed:
        if self._is_new:  # Only now is the caller's connection among the sockets.
            self._is_new = False
            _keep_sockets_from_children()
        if self._host.finished:
            threading._shutdown()  # type: ignore[attr-defined]  # Its threads finish first.
            _import_ray().actor.exit_actor()
        return _for_ray(self._host.answer(_from_ray(request)))


def _keep_sockets_from_children() -> None:
    """Ray learns of an actor's death when its sockets close, so no child may hold them open."""
    inodes = {}
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if fd > 2 and stat.S_ISSOCK((status := os.fstat(fd)).st_mode):
                os.set_inheritable(fd, False)
                inodes[fd] = status.st_ino

    def close_them() -> None:
        for fd, inode in inodes.items():
            with suppress(OSError):
                if os.fstat(fd).st_ino == inode:
                    os.close(fd)

    after_fork(close_them)


def _for_ray(packet: Packet) -> bytes | Sealed:
    """Ray passes bytes as they are, and pickles a tuple once more."""
    return seal(packet) if isinstance(packet, Bundle) else bytes(packet)


def _from_ray(message: bytes | Sealed) -> Packet:
    return message if isinstance(message, bytes) else reopen(message)


class _RayLauncher(Launcher):
    def __init__(self, bootstraps: Bootstraps, options: dict[str, Any]) -> None:
        self._bootstraps, self._options = bootstraps, options
        self._ray = ray = _import_ray()
        self._actor_class = ray.remote(_Actor).options(**options)
        if not ray.is_initialized():
            ray.init()
        # Again, so that at exit the objects are closed before Ray shuts down.
        for hook in exit_hooks:
            atexit.unregister(hook)
            atexit.register(hook)

    def bootstrap(self, index: int) -> Factory:
        return self._bootstraps.for_worker(index)

    def start(self) -> "_RayTransport":
        return _RayTransport(self._ray, self._actor_class.remote())

    def slow_start_advice(self) -> str:
        free = {k: v for k, v in self._ray.available_resources().items() if "node:" not in k}
        return (
            f"Each actor asked for {self._options}, and the cluster has {free} free. Ask for "
            "less, add nodes, or pass a longer RayBackend(start_timeout=...)."
        )


class _RayTransport(Transport):
    """Ray tells of a reply on a thread of its own, which passes that on through a pipe.

    Nothing can be cancelled: Ray cannot interrupt a running method, nor say at once whether it has
    dropped a queued one.
    """

    poller = FdPoller(0)

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor
        self._calls: deque[tuple[int, list[Any], Any]] = deque()
        self._cause = "it was killed"
        self._killed = False
        self.last_sent, self.backlog = 0, deque()
        self._wakeup, self._waker = pipe()
        self.read_fd, self.write_fd = self._wakeup.fileno(), self._waker.fileno()
        for fd in self.read_fd, self.write_fd:
            os.set_blocking(fd, False)

    def send(self, call_id: int, packet: Packet) -> None:
        if self.has_ended():
            self.last_sent = call_id
            return
        reference = self._actor.answer.remote(_for_ray(packet))
        outcome: list[Any] = []
        # What `reference.future()` is made of, less a lock that Ctrl-C can leave held.
        reference._on_completed(partial(self._wake, outcome))
        self.last_sent = call_id
        self._calls.append((call_id, outcome, reference))

    def _wake(self, outcome: list[Any], result: Any) -> None:
        outcome.append(result)
        with suppress(OSError, ValueError):
            self._waker.write(b"!")

    def exchange(self, deliver: Deliver) -> bool:
        self._wakeup.read(4096)
        moved = False
        while self._calls and self._calls[0][1]:
            call_id, (result,), _ = self._calls[0]
            if isinstance(result, BaseException):
                self._cause = " ".join(str(result).split())
                self.kill()
                raise EOFError
            deliver(call_id, _from_ray(result))
            self._calls.popleft()
            moved = True
        return moved

    def has_ended(self) -> bool:
        return self._killed or not self._ray.is_initialized()

    def kill(self) -> None:
        if not self.has_ended():
            with suppress(self._ray.exceptions.RayError, ValueError):  # From an earlier session.
                self._ray.kill(self._actor)
        self._killed = True
        self._wake([], None)

    def exit_info(self) -> ExitInfo:
        cause = self._cause if self._ray.is_initialized() else "Ray was shut down"
        return ExitInfo("was lost", reason=cause.rstrip("."), loses_replies=True)

    def release(self) -> None:
        self._calls.clear()
        self._wakeup.close()
        self._waker.close()
