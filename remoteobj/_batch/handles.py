"""`batch.envs[i]`: one env of a batch, with the proxy interface."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, SupportsIndex, overload

from remoteobj._batch.arguments import env_id, select
from remoteobj._batch.scheduler import Commands, Scheduler
from remoteobj._batch.selection import Selection
from remoteobj._envs.shard import resolve_env
from remoteobj._errors import SerializationError
from remoteobj._host.host import Host
from remoteobj._host.verbs import LIVE_VERBS, Args, Arguments, Kwargs, Verb
from remoteobj._proxy.blocks import check_blocks
from remoteobj._proxy.interface import Proxy
from remoteobj._step.frozen import by_reference
from remoteobj._step.messages import EnvCommand
from remoteobj._workers.group import KeepAlive
from remoteobj._workers.worker import Call


class EnvHandle(Proxy[Any]):
    def __init__(self, scheduler: Scheduler, keep_alive: KeepAlive, env: int) -> None:
        super().__init__(
            scheduler.group, keep_alive, scheduler.shard_of[env].worker, scheduler.options
        )
        self._scheduler, self._env, self._shard = scheduler, env, scheduler.shard_of[env]

    def close(self, timeout: float | None = None) -> NoReturn:
        raise TypeError(f"env {self._env} belongs to a batch; close the batch instead")

    def restart(self) -> NoReturn:
        raise TypeError(f'env {self._env} belongs to a batch; give that on_crash="restart"')

    def _name(self) -> str:
        return f"env {self._env} of a batch"

    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs, keep: int = 0) -> Call:
        self._group.check_open()
        try:
            commands = self._commands(verb, path, (args, kwargs), keep)
        except SerializationError as error:
            (call := Call(self._worker, verb, path)).fail(error)
            return call
        check_blocks(self._worker)
        return self._shard.run([self._env], commands.each, commands.loans, self._options)

    def _commands(self, verb: Verb, path: str, arguments: Arguments, keep: int) -> Commands:
        if verb in LIVE_VERBS and not self._worker.is_remote:  # As for a `LocalProxy`.
            return Commands([EnvCommand(verb, path, by_reference(arguments), keep)], {})
        return self._scheduler.commands(verb, path, [arguments], keep, self._options)

    def _reduce_to_object(self) -> Any:
        return resolve_env, (-(self._worker.connection.pid or 0), self._env)

    def _object_in(self, host: Host) -> Any:
        return host.obj.env(self._env)


class EnvHandles:
    """The envs of a batch or a view, indexed by their ids in the whole batch."""

    def __init__(self, handles: Sequence[EnvHandle], selection: Selection) -> None:
        self._handles, self._ids, self._members = handles, selection.ids, selection.members

    @overload
    def __getitem__(self, key: SupportsIndex) -> EnvHandle: ...
    @overload
    def __getitem__(self, key: slice) -> list[EnvHandle]: ...
    def __getitem__(self, key: Any) -> Any:
        total = len(self._handles)
        if isinstance(key, slice):
            return [self._handles[env] for env in select(key, self._ids, self._members, total)]
        return self._handles[env_id(key, self._members, total)]

    def __iter__(self) -> Iterator[EnvHandle]:
        return (self._handles[env] for env in self._ids)

    def __len__(self) -> int:
        return len(self._ids)
