"""A job is one message to one worker. Its reply updates the records as it arrives.

So the records stay true whether or not anybody is still waiting: after Ctrl-C, a cancelled task,
or a future that was never collected.
"""

from collections.abc import Sequence

from remoteobj._batch.arguments import name_envs
from remoteobj._batch.reader import Records
from remoteobj._batch.shard_proxy import Recovery
from remoteobj._data.messages import ShardReport, was_stepped
from remoteobj._data.sheets import ALL_MARKS, Answer, Sheet
from remoteobj._envs.shard import FrozenCommand
from remoteobj._errors import SerializationError
from remoteobj._proxy.worker import Call
from remoteobj._wire.copies import thaw
from remoteobj._wire.exceptions import add_note


class Job(Call):
    sheet: Sheet
    errors: dict[int, Exception] = {}  # noqa: RUF012  # By env. Replaced, never changed.
    to_remember: Sequence[FrozenCommand] = ()  # One for each env, if they succeed.
    single = False  # The value is one env's, not a list.

    def __init__(
        self,
        verb: str,
        path: str,
        worker: int,
        ids: Sequence[int],
        records: Records,
        recovery: Recovery | None,
    ) -> None:
        self.verb, self.path, self.shard, self.ids = verb, path, worker, ids
        self._records, self._recovery = records, recovery

    def accept(self, value: Answer) -> None:
        sheet, news = value
        self.sheet, recovery = sheet, self._recovery
        self._records.latest.keep(sheet)
        if recovery and recovery.streaks[self.shard] and any(map(was_stepped, sheet[ALL_MARKS])):
            recovery.streaks[self.shard] = 0
        if news is not None:
            self._read(news)

    def _read(self, news: ShardReport) -> None:
        self._records.note(news)
        errors = {env: failure.error for env, failure in news.failures.items()}
        if self._recovery:
            for env, command in zip(self.ids, self.to_remember, strict=False):
                if env not in errors:
                    self._recovery.remember(env, command)
        values = dict(news.values)
        for env in () if self._records.local else news.values:
            try:
                values[env] = thaw(values[env])
            except SerializationError as unreadable:
                errors[env] = unreadable
        for env, error in errors.items():
            if type(error) is SerializationError and str(self) not in str(error):
                error.args = (f"{error} (for {self})",)
            add_note(error, f"Raised by {name_envs([env])} during {self}.")
        self.errors, self.error = errors, next(iter(errors.values()), None)
        self.value = values.get(self.ids[0]) if self.single else values


def raise_errors(jobs: Sequence[Job]) -> None:
    """Raise the first error, a lost worker's before any other, and mention the rest on it."""
    failed = sorted(
        (job for job in jobs if job.done and job.error is not None), key=lambda job: not job.lost
    )
    if not failed:
        return
    first = failed[0].error
    assert first is not None
    others = []
    for job in failed:
        job.mark_read()
        errors: list[tuple[Sequence[int], Exception | None]]
        errors = [([env], error) for env, error in job.errors.items()] or [(job.ids, job.error)]
        others += [
            f"{name_envs(ids)}: {error!r:.200}" for ids, error in errors if error is not first
        ]
    if others:
        add_note(first, f"{len(others)} more failed, such as " + "; ".join(others[:3]))
    raise first
