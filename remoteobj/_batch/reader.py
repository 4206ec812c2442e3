"""Turns `Rows` into the `Step` or `Reset` that users get, and owns the observation buffers."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from remoteobj._batch.agents import AgentMask, Agents
from remoteobj._batch.latest import Latest
from remoteobj._batch.results import Reset, Step
from remoteobj._batch.rewards import stack_by_agent, stack_rewards
from remoteobj._errors import ClosedError, SerializationError
from remoteobj._step.collate import DICTS, read_only, stack
from remoteobj._step.frozen import Frozen, freeze, freeze_each, thaw
from remoteobj._step.layout import Leaf
from remoteobj._step.loop import columns
from remoteobj._step.messages import Api
from remoteobj._step.obs_buffer import NO_SLOT, SLOTS, ObsBuffer, learn_layout
from remoteobj._step.rows import FLAGS_COLUMN, FLOAT, SLOT_COLUMN, WAS_RESET, Rows, join
from remoteobj._wire.exceptions import add_note
from remoteobj._wire.shm import Memory

log = logging.getLogger("remoteobj")

_MOST_BUFFERS = 4


class Reader:
    """Unless it `stacks_parts`, observations are one array, or else a tuple by env.

    It `is_local` in a `SyncBatch`, whose values need not be picklable.
    """

    def __init__(
        self,
        envs: int,
        stack: bool,
        copy: bool = True,
        stacks_parts: bool = True,
        is_local: bool = False,
    ) -> None:
        self.api, self.latest = Api(None, True, False), Latest(envs)
        self.observation_space: Any = None
        self.action_space: Any = None
        self.buffer: ObsBuffer | None = None  # The one that steps write to.
        self.is_local = is_local
        self._ids, self._stack, self._copy = self.latest.ids, stack, copy
        self._stacks_parts = stacks_parts
        self._hand_out = _copy_each if not stack else np.ndarray.copy if copy else np.ndarray.view
        self._buffers: list[ObsBuffer] = []  # Buffer i has the slots from i * SLOTS.
        # If observations are one array: for each slot, a view of all envs' observations there.
        self._stacked: dict[int, Any] = {}
        self._memory: Memory | None = None
        self._misses = self._patience = 0  # Steps in a row that missed the buffer, and a limit.
        self._api_examples: dict[str, int] = {}
        self._agents = Agents({})
        self._warned_of: set[str] = set()
        self._lock = threading.RLock()

    def connect(self, memory: Memory | None, offset: int, share: Callable[[], None]) -> None:
        """Buffers go in `memory` from `offset` on, and `share` tells the workers of each."""
        self._memory, self._offset, self._share = memory, offset, share

    def disconnect(self) -> None:
        """Copy the latest results out of the buffers, which then go."""
        if self.buffer:
            self.latest.note(join(map(self.latest_of, self._ids)))
        self._memory, self.buffer, self._buffers, self._stacked = None, None, [], {}

    def freeze_each(self, values: Iterable[Any], command: str) -> list[Frozen]:
        try:
            return freeze_each(values, self.is_local)
        except SerializationError as error:
            error.args = (f"{error} (in the arguments of {command})",)
            raise

    def note_apis(self, apis: dict[Api, int]) -> None:
        for api, env in apis.items():
            if api.name is not None:
                self._api_examples.setdefault(api.name, env)
            if len(self._api_examples) > 1:
                self._stacked = {}  # So that every step says so.
            if api.name is not None or self.api.name is None:
                self.api = api

    def note_spaces(self, described: list[dict[str, Frozen]]) -> None:
        self._check_one_api()
        spaces = [
            {name: self._space(name, frozen) for name, frozen in each.items()}
            for each in described
            if each
        ]
        self.observation_space, self.action_space = spaces[0]["observation"], spaces[0]["action"]
        if self.api.by_agent:
            pairs = (pair for each in spaces for pair in (each["observation"] or {}).items())
            self._agents = Agents(dict(pairs))

    def _space(self, name: str, frozen: Frozen) -> Any:
        try:
            return thaw(frozen)
        except SerializationError as error:
            message = f"single_{name}_space is None, because the space could not be read: {error}"
            self.warn_once(f"{name}_space", message)
            return None

    def make_reset(self, rows: Rows) -> Reset:
        try:
            obs, mask = self._observations(rows)
            if not self._patience:
                self._find_layout(rows)
            return Reset(rows, obs, mask)
        except SerializationError as error:
            raise _blame(rows, error) from error.__cause__

    def make_partial_reset(self, ids: list[int], fresh: Iterable[int]) -> Reset:
        """The latest observation of each env in `ids`, and the infos of those that are `fresh`."""
        rows = join(map(self.latest_of, ids))
        infos = {env: rows.infos[env] for env in fresh if env in rows.infos}
        return self.make_reset(rows._replace(infos=infos))

    def make_step(self, rows: Rows, is_new: bool = True) -> Step:
        ids, data, _, _, extras = rows
        try:
            obs = self._view_of_block(ids, data[SLOT_COLUMN])
            if obs is not None:
                obs, mask, self._misses = self._hand_out(obs), None, 0
            else:
                obs, mask = self._observations(rows)
                if is_new:
                    self._count_misses(rows)
            rewards, terminated, truncated = columns(data)
            if mask is not None or (extras and any("reward" in each for each in extras.values())):
                rewards = self._unusual_rewards(rows, mask, is_new)
            return Step(rows, obs, mask, rewards, terminated, truncated, self.api.tells_truncation)
        except SerializationError as error:
            raise _blame(rows, error) from error.__cause__

    def latest_of(self, env: int) -> Rows:
        """The env's latest result, with no part in a slot."""
        while True:
            source = self.latest.holding(env)
            rows = source.only(env)
            if (row := rows.row(env)).slot == NO_SLOT:
                return rows
            try:
                obs = {env: freeze(self._observation(rows, env, row.slot), self.is_local)}
            except SerializationError:  # The step has reported that.
                obs = {}
            except ClosedError:  # Just now, by another thread.
                continue
            if self.latest.holding(env) is source:  # Or another thread has reused the slot.
                return rows._replace(data=row._replace(slot=NO_SLOT).pack(), obs=obs)

    def _view_of_block(self, ids: list[int], slots: bytes) -> Any:
        """A view of the envs' observations if they lie side by side in one slot, or else `None`."""
        stacked = self._stacked.get(slots[0]) if slots else None
        if stacked is None or slots.count(slots[0]) < len(ids):
            return None
        if ids is self._ids:
            return stacked
        block = slice(ids[0], ids[0] + len(ids))
        return stacked[block] if ids == self._ids[block] else None

    def _observations(self, rows: Rows) -> tuple[Any, AgentMask | None]:
        self._check_one_api()
        ids, slots, space, mask = rows.ids, rows.data[SLOT_COLUMN], self.observation_space, None
        stacks = self._stack and bool(ids)
        on_mixed = partial(self._warn_of_dtypes, ids) if self._stacks_parts else None
        buffer = self._buffer_of(slots[0]) if ids else None
        if buffer and min(slots) in buffer.slots and max(slots) in buffer.slots:
            index: Any = slots[0] % SLOTS, slice(ids[0], ids[0] + len(ids))
            is_block = slots.count(slots[0]) == len(ids) and ids == self._ids[index[1]]
            if not is_block:
                index = [slot % SLOTS for slot in slots], ids  # This kind of indexing copies.
            others = zip(*thaw(list(map(rows.obs.get, ids))) if rows.obs else (), strict=True)
            is_stackable = self._stacks_parts or type(buffer.layout) is Leaf
            if stacks and is_stackable and not self.api.by_agent:
                copy, stack_part = self._copy and is_block, partial(stack, on_mixed=on_mixed)
                obs = buffer.read(index, copy, others, stack_part, space)
                return obs if self._copy else read_only(obs), None
            obs = tuple(buffer.read_each(index, others))
        elif slots.count(NO_SLOT) == len(ids):
            obs = tuple(thaw(list(map(rows.obs.get, ids))))
        else:
            obs = tuple(map(partial(self._observation, rows), ids, slots))
        if self.api.by_agent:
            mask = self._agents.mask(obs)
        if stacks and (self._stacks_parts or type(obs[0]) not in (tuple, *DICTS)):
            obs = (
                stack(obs, space, on_mixed)
                if mask is None
                else self._agents.stack(obs, mask, on_mixed)
            )
        return obs if self._copy else read_only(obs), mask

    def _observation(self, rows: Rows, env: int, slot: int) -> Any:
        """One env's observation, as a copy."""
        value = thaw(rows.obs.get(env))
        return buffer.read_one(slot, env, value) if (buffer := self._buffer_of(slot)) else value

    def _buffer_of(self, slot: int) -> ObsBuffer | None:
        try:
            return None if slot == NO_SLOT else self._buffers[slot // SLOTS]
        except IndexError:
            raise ClosedError("the batch was closed before this result was read") from None

    def _unusual_rewards(self, rows: Rows, mask: AgentMask | None, is_new: bool) -> Any:
        rewards = rows.own_rewards()
        for env, own in zip(rows.ids, rewards, strict=True):
            for reward in own.values() if type(own) is dict else [own]:
                if reward is None or isinstance(reward, str | bytes):
                    self.warn_once(
                        "reward",
                        f"env {env} returned the reward {reward!r}, which is not a number and "
                        f"counts as {np.asarray(reward, FLOAT)}. Make its step() return a float.",
                    )
        try:
            if mask is None:
                return stack_rewards(rows, rewards)
            return stack_by_agent(rows.ids, rewards, mask)
        except ValueError as error:
            if is_new:
                add_note(error, "The step has happened, and its results are in batch.last.")
                raise
        return np.fromiter(rewards, object, len(rewards))  # `last` must work after any error.

    def _count_misses(self, rows: Rows) -> None:
        """The first observation need not be the usual kind: `reset` often has another dtype."""
        is_miss = 2 * rows.data[SLOT_COLUMN].count(NO_SLOT) > len(rows.ids)
        self._misses = self._misses + 1 if is_miss else 0
        if self._misses > self._patience:
            self._find_layout(rows)

    def _find_layout(self, rows: Rows) -> None:
        """Start a buffer for the kind of observation that `rows` had to carry."""
        each = zip(rows.ids, rows.data[SLOT_COLUMN], rows.data[FLAGS_COLUMN], strict=True)
        carried = {bool(flags & WAS_RESET): env for env, slot, flags in each if slot == NO_SLOT}
        if not carried or (memory := self._memory) is None:
            return
        obs = thaw(rows.obs.get(carried[min(carried)]))
        layout, width = learn_layout(obs, self.observation_space)
        with self._lock, suppress(OSError):  # With no room to map it, messages carry everything.
            self._misses, self._patience = 0, 2 * self._patience + 1
            old, count = self.buffer, len(self._buffers)
            if width and count < _MOST_BUFFERS and layout != (old and old.layout):
                offset = old.end if old else self._offset
                new = ObsBuffer(memory, layout, width, len(self._ids), offset, count * SLOTS)
                self.buffer = new
                self._buffers += [new]
                self._stacked = self._stack_all(new)
        if self.buffer:
            self._share()

    def _stack_all(self, buffer: ObsBuffer) -> dict[int, Any]:
        layout = buffer.layout
        if type(layout) is not Leaf or self.api.by_agent:
            return {}
        # The rest take more than `_hand_out`: numbers are never views, and keep their own types.
        if not ((self._stack and self._copy) or (layout.shape and (self._stack or self._copy))):
            return {}
        return {slot: read_only(buffer.whole(slot)) for slot in buffer.slots}

    def _check_one_api(self) -> None:
        if len(self._api_examples) > 1:
            examples = sorted((env, name) for name, env in self._api_examples.items())
            found = ", ".join(f"env {env} is {name!r}" for env, name in examples)
            raise TypeError(f"a batch takes envs of one API, but {found}; wrap them to agree")

    def _warn_of_dtypes(self, ids: list[int], dtypes: list[Any]) -> None:
        ((usual, _),) = Counter(dtypes).most_common(1)
        env, dtype = next(pair for pair in zip(ids, dtypes, strict=True) if pair[1] != usual)
        self.warn_once(
            "dtype",
            f"env {env} returned an observation of {dtype} where others have {usual}, so they are "
            "left a tuple by env, not stacked. Make reset() and step() return one dtype, with "
            "astype().",
        )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            log.warning("%s", message)


def _copy_each(stacked: Any) -> tuple[Any, ...]:
    return tuple(map(np.ndarray.copy, islice(stacked, len(stacked))))


def _blame(rows: Rows, error: SerializationError) -> SerializationError:
    for env in unreadable_envs(rows)[:1]:
        error.args = (f"{error} (in the result of env {env})",)
        add_note(error, "The other envs' results are in batch.last.")
    return error


def unreadable_envs(rows: Rows) -> list[int]:
    """Those whose results have a value that cannot be unpickled here."""
    each = rows.by_env().items()
    return [env for env, own in each if not _can_thaw([own.obs, own.infos, own.extras])]


def readable(rows: Rows) -> Rows:
    """`rows`, which have nothing in a slot, less the values that cannot be unpickled."""
    carried: list[dict[int, Any]] = [rows.obs, rows.infos, rows.extras]
    obs, infos, extras = ({e: v for e, v in each.items() if _can_thaw(v)} for each in carried)
    return rows._replace(obs=obs, infos=infos, extras=extras)


def _can_thaw(frozen: Frozen) -> bool:
    try:
        thaw(frozen)
    except SerializationError:
        return False
    return True
