"""`batch.envs[i]`: one env of a batch, with the interface of a proxy.

A plain proxy sends each command straight to its worker. A handle sends it through the env's
`ShardProxy` instead, so that the batch remembers a setting or a load, and knows of a reset.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, SupportsIndex, overload

from remoteobj._batch.scheduler import Commands, Scheduler
from remoteobj._batch.selection import Selection, check_env_id, select_ids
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
    """A proxy for one env of a batch."""

    def __init__(self, scheduler: Scheduler, keep_alive: KeepAlive, env: int) -> None:
        shard = scheduler.shard_of[env]
        super().__init__(scheduler.group, keep_alive, shard.worker, scheduler.options)
        self._scheduler = scheduler
        self._shard = shard
        self._env = env

    def close(self, timeout: float | None = None) -> NoReturn:
        raise TypeError(f"env {self._env} belongs to a batch; close the batch instead")

    def restart(self) -> NoReturn:
        raise TypeError(
            f"env {self._env} belongs to a batch; call the batch's recycle(), or give it "
            'on_crash="restart" to have lost workers replaced'
        )

    def _name(self) -> str:
        return f"env {self._env} of a batch"

    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs, keep: int = 0) -> Call:
        self._group.check_open()
        try:
            commands = self._commands(verb, path, (args, kwargs), keep)
        except SerializationError as error:  # As with any proxy, the command's future raises it.
            call = Call(self._worker, verb, path)
            call.fail(error)
            return call
        check_blocks(self._worker)
        return self._shard.run([self._env], commands.each, commands.loans, self._options)

    def _commands(self, verb: Verb, path: str, arguments: Arguments, keep: int) -> Commands:
        if verb in LIVE_VERBS and not self._worker.is_remote:
            # As with a `LocalProxy`, `live` passes an env in this process the arguments themselves.
            command = EnvCommand(verb, path, by_reference(arguments), keep)
            return Commands(each=[command], loans={})
        return self._scheduler.commands(verb, path, [arguments], keep, self._options)

    def _reduce_to_object(self) -> Any:
        # In its own worker, the shard is known by the negative of that worker's pid.
        shard_number = -(self._worker.connection.pid or 0)
        return resolve_env, (shard_number, self._env)

    def _object_in(self, host: Host) -> Any:
        return host.obj.env(self._env)


class EnvHandles:
    """The envs of a batch or a view, indexed by their ids in the whole batch."""

    def __init__(self, handles: Sequence[EnvHandle], selection: Selection) -> None:
        self._handles = handles  # Those of the whole batch.
        self._selection = selection

    @overload
    def __getitem__(self, key: SupportsIndex) -> EnvHandle: ...
    @overload
    def __getitem__(self, key: slice) -> list[EnvHandle]: ...
    def __getitem__(self, key: Any) -> Any:
        total = len(self._handles)
        if isinstance(key, slice):
            return [self._handles[env] for env in select_ids(key, self._selection, total)]
        return self._handles[check_env_id(key, self._selection.members, total)]

    def __iter__(self) -> Iterator[EnvHandle]:
        return (self._handles[env] for env in self._selection.ids)

    def __len__(self) -> int:
        return len(self._selection.ids)
