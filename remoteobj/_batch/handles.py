"""`batch.envs[i]`: one env of a batch, with the proxy interface."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from remoteobj._batch.arguments import env_id, select
from remoteobj._batch.scheduler import Fleet
from remoteobj._errors import SerializationError
from remoteobj._host.host import Command
from remoteobj._proxy.group import Lease
from remoteobj._proxy.proxy import Proxy
from remoteobj._proxy.worker import Link, Reply


class EnvHandle(Proxy):
    def __init__(self, fleet: Fleet, lease: Lease, env: int) -> None:
        super().__init__(fleet.crew, lease)
        self._fleet, self._env = fleet, env

    def close(self) -> NoReturn:
        raise TypeError(f"env {self._env} belongs to a batch; close the batch instead")

    def restart(self) -> NoReturn:
        raise TypeError(f'env {self._env} belongs to a batch; give that on_crash="restart"')

    def _link(self) -> Link:
        return self._crew.links[self._fleet.worker_of[self._env]]

    def _submit(self, command: Command) -> Reply:
        fleet, env = self._fleet, self._env
        self._crew.check_open()
        try:
            frozen = fleet.freeze_command(command)
        except SerializationError as error:
            return self._link().refuse(Reply(command[0], command[1]), error)
        return fleet.submit_commands(fleet.worker_of[env], (env,), [frozen], False, single=True)


class EnvHandles:
    """The envs of a batch or a view, indexed by their ids in the whole batch."""

    def __init__(self, handles: Sequence[EnvHandle], ids: Sequence[int]) -> None:
        self._handles, self._ids = handles, ids

    def __getitem__(self, key: Any) -> Any:
        total = len(self._handles)
        if isinstance(key, slice):
            return [self._handles[env] for env in select(key, self._ids, total)]
        return self._handles[env_id(key, self._ids, total)]

    def __iter__(self) -> Iterator[EnvHandle]:
        return (self._handles[env] for env in self._ids)

    def __len__(self) -> int:
        return len(self._ids)
