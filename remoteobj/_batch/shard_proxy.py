"""Replacing a lost worker, and what must be remembered to give its envs their past back."""

import logging
from collections.abc import Sequence
from typing import Any

from remoteobj._batch.reader import Records
from remoteobj._data.seeds import restart_seed
from remoteobj._envs.shard import EnvState, FrozenCommand
from remoteobj._proxy.group import WorkerGroup
from remoteobj._proxy.worker import ErrandReply, Worker

log = logging.getLogger("remoteobj")


class Recovery:
    def __init__(self, group: WorkerGroup, records: Records, max_restarts: int) -> None:
        self.max_restarts = max_restarts
        self.streaks = [0] * len(group.workers)  # Restarts since each worker's last good step.
        self._seeds: dict[int, int] = {}
        self.kept_options: dict[int, Any] = {}
        self._group, self._records = group, records
        self._commands: list[dict[str, FrozenCommand]] = [{} for _ in range(records.envs)]
        self._restarts = [0] * len(group.workers)
        self._restored = list(group.workers)

    def remember(self, env: int, command: FrozenCommand) -> None:
        """Keep one command for each path, ordered by last write."""
        commands, path = self._commands[env], command[1]
        self._commands[env] = {p: c for p, c in commands.items() if p != path} | {path: command}

    def remember_seeds(self, ids: Sequence[int], seeds: Sequence[int | None]) -> None:
        self._seeds.update((env, s) for env, s in zip(ids, seeds, strict=True) if s is not None)

    def working_link(self, worker: int) -> Worker:
        """The worker's link, replaced first if it is lost and may be. This never waits."""
        group = self._group
        with group.lock:
            link = group.workers[worker]
            if link.fate and self.streaks[worker] < self.max_restarts and not group.closed:
                link.poll()
                group.start(worker)
                self.streaks[worker] += 1
                self._restarts[worker] += 1
                log.warning(
                    "restarting a worker (%d of at most %d in a row): %s",
                    self.streaks[worker],
                    self.max_restarts,
                    link.loss or f"{link.role.name} died while idle",
                )
                link = group.workers[worker]
            if link is not self._restored[worker]:  # Separately, in case of an interrupt.
                ids = link.role.ids
                pasts = [self._past(env, self._restarts[worker]) for env in ids]
                reply = ErrandReply("call", "restore")
                reply.limit = group.timeout * max(1, *(len(past.commands) for past in pasts))
                link.submit(reply, ("call", "restore", (ids, pasts), {}))
                share_board(group, self._records, [link])
                self._restored[worker] = link
            return link

    def _past(self, env: int, restarts: int) -> EnvState:
        return EnvState(
            list(self._commands[env].values()),
            restart_seed(self._seeds[env], env, restarts) if env in self._seeds else None,
            self.kept_options.get(env),
            None if env in self._records.needs_reset else self._records.detached(env),
            self._records.api.tells_truncation,
        )


def share_board(group: WorkerGroup, records: Records, links: Sequence[Worker]) -> None:
    """Tell workers of the board. One that never hears keeps its observations in its rows."""
    if board := records.board:
        arguments = group.memory, board.layout, records.envs
        for link in links:
            link.submit(ErrandReply("call", "share"), ("call", "share", arguments, {}))
