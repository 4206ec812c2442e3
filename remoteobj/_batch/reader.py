"""Turning `Rows`, the form in which results arrive, into the `Step` or `Reset` that users get.

The `Reader` knows what the envs have said about themselves: their API and their spaces. It leaves
observations to `observations.py`, the memory for those to `buffers.py`, and unusual rewards to
`rewards.py`.

Values arrive frozen, and are unpickled only here. So this is also where a value that cannot be
unpickled is found, and traced to its env.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from remoteobj._batch.agents import AgentMask, Agents
from remoteobj._batch.buffers import ObsBuffers
from remoteobj._batch.env_warnings import EnvWarnings
from remoteobj._batch.latest import Latest
from remoteobj._batch.observations import Collator
from remoteobj._batch.results import Reset, Step
from remoteobj._batch.rewards import stack_by_agent, stack_rewards, warn_of_non_numbers
from remoteobj._errors import ClosedError, SerializationError
from remoteobj._step.frozen import Frozen, freeze, freeze_each, thaw
from remoteobj._step.loop import columns
from remoteobj._step.messages import Api
from remoteobj._step.obs_buffer import NO_SLOT
from remoteobj._step.rows import SLOT_COLUMN, Rows, join
from remoteobj._wire.exceptions import add_note
from remoteobj._wire.shm import Memory


class Reader:
    """Makes the results of one batch.

    Args:
        envs: How many envs the batch has.
        stack: The batch's option of that name.
        copy: The batch's option of that name.
        stacks_nested: See `Collator`.
        is_local: Whether this is a `SyncBatch`, whose values need not be picklable.
    """

    def __init__(
        self,
        envs: int,
        stack: bool,
        copy: bool = True,
        stacks_nested: bool = True,
        is_local: bool = False,
    ) -> None:
        self.is_local = is_local
        self.api = Api(name=None, tells_truncation=True, by_agent=False)
        self.observation_space: Any = None
        self.action_space: Any = None
        self.latest = Latest(envs)
        self.buffers = ObsBuffers(envs)
        self.warnings = EnvWarnings()
        self._collator = Collator(
            self.latest.ids,
            self.buffers,
            self.warnings,
            stack=stack,
            copy=copy,
            stacks_nested=stacks_nested,
        )
        self._first_env_by_api: dict[str, int] = {}  # More than one entry is an error.

    def connect(self, memory: Memory | None, offset: int, share_buffer: Callable[[], None]) -> None:
        """Put buffers in `memory` from `offset` on. `share_buffer` tells the workers of each."""
        self.buffers.use_memory(memory, offset)
        self._share_buffer = share_buffer

    def disconnect(self) -> None:
        """Release the buffers. The latest results are copied out first, for `batch.last`."""
        if self.buffers.current:
            self.latest.record(self.latest_rows(self.latest.ids))
        self._collator.disable_blocks()
        self.buffers.release()

    def freeze_each(self, values: Iterable[Any], command: str) -> list[Frozen]:
        """Freeze each env's argument for `command`, which an error then names."""
        try:
            return freeze_each(values, self.is_local)
        except SerializationError as error:
            error.args = (f"{error} (in the arguments of {command})",)
            raise

    # What the envs say about themselves.

    def record_apis(self, apis: dict[Api, int]) -> None:
        """Take in the APIs of a shard's envs. Each comes with the first env that has it."""
        for api, env in apis.items():
            if api.name is not None:
                self._first_env_by_api.setdefault(api.name, env)
            if len(self._first_env_by_api) > 1:
                self._collator.disable_blocks()  # So that every step reaches `_check_one_api`.
            if api.name is not None or self.api.name is None:
                self.api = api

    def record_spaces(self, descriptions: list[dict[str, Frozen]]) -> None:
        """Take in each env's answer to `describe`.

        Only env 0 sends its spaces, unless they are by agent, for other envs may have other agents.
        """
        self._check_one_api()
        spaces = []
        for description in descriptions:
            if description:
                spaces.append(self._thaw_spaces(description))
        self.observation_space = spaces[0]["observation"]
        self.action_space = spaces[0]["action"]
        if self.api.by_agent:
            space_by_agent: dict[Any, Any] = {}
            for env_spaces in spaces:
                space_by_agent.update(env_spaces["observation"] or {})
            self._collator.agents = Agents(space_by_agent)

    def _thaw_spaces(self, description: dict[str, Frozen]) -> dict[str, Any]:
        spaces = {}
        for name, frozen in description.items():
            try:
                spaces[name] = thaw(frozen)
            except SerializationError as error:  # Spaces are optional, so the batch goes on.
                self.warnings.unreadable_space(name, error)
                spaces[name] = None
        return spaces

    def _check_one_api(self) -> None:
        if len(self._first_env_by_api) > 1:
            examples = sorted((env, name) for name, env in self._first_env_by_api.items())
            found = ", ".join(f"env {env} is {name!r}" for env, name in examples)
            raise TypeError(f"a batch takes envs of one API, but {found}; wrap them to agree")

    # Results.

    def make_reset(self, rows: Rows) -> Reset:
        try:
            self._check_one_api()
            obs, mask = self._collator.collate(rows, self.observation_space, self.api.by_agent)
            if not self.buffers.allowed_misses:  # No layout has been tried yet.
                self._adapt_buffer(rows)
            return Reset(rows, obs, mask)
        except SerializationError as error:
            raise _with_env_named(error, rows) from error.__cause__

    def make_partial_reset(self, ids: list[int], reset_ids: Iterable[int]) -> Reset:
        """The latest observation of each env in `ids`, with infos only for those in `reset_ids`."""
        rows = self.latest_rows(ids)
        infos = {env: rows.infos[env] for env in reset_ids if env in rows.infos}
        return self.make_reset(rows._replace(infos=infos))

    def make_step(self, rows: Rows, is_new: bool = True) -> Step:
        """`is_new` is false for rows that are being read again, as for `batch.last`."""
        # Hot path: an ordinary step calls only `read_block`, `columns` and `Step`.
        ids, data, _, _, extras = rows
        try:
            obs = self._collator.read_block(ids, data[SLOT_COLUMN])
            if obs is not None:
                mask = None
                self.buffers.misses = 0
            else:
                self._check_one_api()
                obs, mask = self._collator.collate(rows, self.observation_space, self.api.by_agent)
                if is_new and self.buffers.count_step(rows):
                    self._adapt_buffer(rows)
            rewards, terminated, truncated = columns(data)
            if mask is not None or (extras and any("reward" in each for each in extras.values())):
                rewards = self._unusual_rewards(rows, mask, is_new)
            return Step(rows, obs, mask, rewards, terminated, truncated, self.api.tells_truncation)
        except SerializationError as error:
            raise _with_env_named(error, rows) from error.__cause__

    def latest_rows(self, ids: list[int]) -> Rows:
        """The latest result of each env in `ids`, as `latest_of` gives it."""
        return join([self.latest_of(env) for env in ids])

    def latest_of(self, env: int) -> Rows:
        """The env's latest result. Its observation is copied out of its slot, so it can be kept."""
        while True:
            source = self.latest.holding(env)
            rows = source.only(env)
            row = rows.row(env)
            if row.slot == NO_SLOT:
                return rows
            try:
                obs = {env: freeze(self._collator.read_one(rows, env, row.slot), self.is_local)}
            except SerializationError:  # The step has raised this error already.
                obs = {}
            except ClosedError:  # Another thread has just closed the batch, and copied the result.
                continue
            # If the env has a newer result by now, another thread may have reused the slot.
            if self.latest.holding(env) is source:
                return rows._replace(data=row._replace(slot=NO_SLOT).pack(), obs=obs)

    def _adapt_buffer(self, rows: Rows) -> None:
        buffer = self.buffers.adapt_to(rows, self.observation_space)
        if buffer is None:
            return
        if not self.api.by_agent:  # Observations by agent need a mask, which only `collate` makes.
            self._collator.enable_blocks(buffer)
        self._share_buffer()

    def _unusual_rewards(self, rows: Rows, mask: AgentMask | None, is_new: bool) -> Any:
        """Stack rewards that a row's float cannot stand for, such as vectors or dicts by agent."""
        rewards = rows.own_rewards()
        warn_of_non_numbers(rows.ids, rewards, self.warnings)
        try:
            if mask is None:
                return stack_rewards(rows, rewards)
            return stack_by_agent(rows.ids, rewards, mask)
        except ValueError as error:
            if is_new:
                add_note(error, "The step has happened, and its results are in batch.last.")
                raise
        # `batch.last` must work after any error, so it gets the rewards as they are.
        return np.fromiter(rewards, object, len(rewards))


def first_unreadable_env(rows: Rows) -> int | None:
    """The first env whose result has a value that cannot be unpickled in this process."""
    for env, result in rows.by_env().items():
        if not _can_thaw([result.obs, result.infos, result.extras]):
            return env
    return None


def readable(rows: Rows) -> Rows:
    """`rows` without the values that cannot be unpickled. The rows must have nothing in a slot."""
    return rows._replace(
        obs=_only_readable(rows.obs),
        infos=_only_readable(rows.infos),
        extras=_only_readable(rows.extras),
    )


def _with_env_named(error: SerializationError, rows: Rows) -> SerializationError:
    env = first_unreadable_env(rows)
    if env is not None:
        error.args = (f"{error} (in the result of env {env})",)
        add_note(error, "The other envs' results are in batch.last.")
    return error


def _only_readable(by_env: dict[int, Any]) -> dict[int, Any]:
    return {env: frozen for env, frozen in by_env.items() if _can_thaw(frozen)}


def _can_thaw(frozen: Frozen) -> bool:
    try:
        thaw(frozen)
    except SerializationError:
        return False
    return True
