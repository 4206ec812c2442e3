"""Turns `Results` into the `Step` or `Reset` that users get, and owns the observation buffers."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from remoteobj._batch.agents import AgentMask, Agents, by_agent
from remoteobj._batch.arguments import name_envs
from remoteobj._batch.results import Reset, Step
from remoteobj._errors import ClosedError, SerializationError
from remoteobj._step.collate import DICTS, float_array, read_only, stack
from remoteobj._step.frozen import NUMBERS, Frozen, freeze, thaw
from remoteobj._step.messages import WAS_RESET, Api, Results
from remoteobj._step.obs_buffer import NO_SLOT, SLOTS, ObsBuffer, learn_layout
from remoteobj._wire.exceptions import add_note
from remoteobj._wire.shm import Memory

log = logging.getLogger("remoteobj")

_MOST_BUFFERS = 4
_FLOAT = np.dtype(np.float64)


class ResultsReader:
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
        self.api = Api(None, True, False)
        self.observation_space: Any = None
        self.action_space: Any = None
        self.buffer: ObsBuffer | None = None  # The one that steps write to.
        self.is_local = is_local
        self._ids, self._stack, self._copy = list(range(envs)), stack, copy
        self._stacks_parts = stacks_parts
        self._buffers: list[ObsBuffer] = []  # Buffer i has the slots from i * SLOTS.
        self._memory: Memory | None = None
        self._misses = self._patience = 0  # Steps in a row that missed the buffer, and a limit.
        self._api_examples: dict[str, int] = {}
        self._agents = Agents({})
        self._warned_of: set[str] = set()
        self._lock = threading.RLock()

    def connect(self, memory: Memory | None, share: Callable[[ObsBuffer], None]) -> None:
        self._memory, self._share = memory, share

    def disconnect(self) -> None:
        self._memory, self.buffer, self._buffers = None, None, []

    def note_apis(self, apis: dict[Api, int]) -> None:
        for api, env in apis.items():
            if api.name is not None:
                self._api_examples.setdefault(api.name, env)
            if api.name is not None or self.api.name is None:
                self.api = api

    def note_spaces(self, described: list[dict[str, Frozen]]) -> None:
        self._check_one_api()
        spaces = thaw([each for each in described if each])
        self.observation_space, self.action_space = spaces[0]["observation"], spaces[0]["action"]
        if self.api.by_agent:
            pairs = (pair for each in spaces for pair in (each["observation"] or {}).items())
            self._agents = Agents(dict(pairs))

    def make_reset(self, results: Results) -> Reset:
        try:
            obs, mask = self._observations(results)
            if not self._patience:
                self._find_layout(results)
            return Reset(results, obs, mask)
        except SerializationError as error:
            raise self._blame(results, error) from error.__cause__

    def make_step(self, results: Results, is_new: bool = True) -> Step:
        ids, slots, rewards, buffer = results.ids, results.slots, results.rewards, self.buffer
        try:
            if (  # The usual case: one array, which the workers have stacked already.
                buffer
                and buffer.is_one_array
                and self._stack
                and ids == self._ids
                and slots.count(slots[0]) == len(ids)
                and slots[0] in buffer.slots
                and len(self._api_examples) < 2
            ):
                obs, mask, self._misses = buffer.arrays[slots[0] % SLOTS], None, 0
                obs = obs.copy() if self._copy else read_only(obs)
            else:
                obs, mask = self._observations(results)
                if is_new:
                    self._count_misses(results)
            if mask is None and NUMBERS.issuperset(map(type, rewards)):
                rewards = np.array(rewards, _FLOAT)  # type: ignore[assignment]
            else:
                rewards = self._unusual_rewards(results, mask)
            return Step(results, obs, mask, rewards, self.api.tells_truncation)
        except SerializationError as error:
            raise self._blame(results, error) from error.__cause__

    def _observations(self, results: Results) -> tuple[Any, AgentMask | None]:
        if len(self._api_examples) > 1:
            self._check_one_api()
        ids, slots, space, mask = results.ids, results.slots, self.observation_space, None
        stacks = self._stack and bool(ids)
        on_mixed = partial(self._warn_of_dtypes, ids) if self._stacks_parts else None
        buffer = self._buffer_of(slots[0]) if stacks and not self.api.by_agent else None
        if (
            buffer
            and (self._stacks_parts or buffer.is_one_array)
            and min(slots) in buffer.slots
            and max(slots) in buffer.slots
        ):
            index: Any = slots[0] % SLOTS, slice(ids[0], ids[0] + len(ids))
            is_block = slots.count(slots[0]) == len(ids) and ids == self._ids[index[1]]
            if not is_block:
                index = [slot % SLOTS for slot in slots], ids  # This kind of indexing copies.
            others = zip(*thaw([results.obs.get(env, []) for env in ids]), strict=True)
            copy = self._copy and is_block
            obs = buffer.read(index, copy, lambda own: stack(next(others), own, on_mixed), space)
        else:
            if slots.count(NO_SLOT) == len(ids):
                obs = tuple(thaw(list(map(results.obs.get, ids))))
            else:
                obs = tuple(map(partial(self._observation, results), ids, slots))
            if self.api.by_agent:
                mask = self._agents.mask(obs)
            if stacks and (self._stacks_parts or type(obs[0]) not in (tuple, *DICTS)):
                obs = (
                    stack(obs, space, on_mixed)
                    if mask is None
                    else self._agents.stack(obs, mask, on_mixed)
                )
        return obs if self._copy else read_only(obs), mask

    def _observation(self, results: Results, env: int, slot: int) -> Any:
        """One env's observation, as a copy."""
        value = thaw(results.obs.get(env))
        return buffer.read_one(slot, env, value) if (buffer := self._buffer_of(slot)) else value

    def _buffer_of(self, slot: int) -> ObsBuffer | None:
        try:
            return None if slot == NO_SLOT else self._buffers[slot // SLOTS]
        except IndexError:
            raise ClosedError("the batch was closed before this result was read") from None

    def _unusual_rewards(self, results: Results, mask: AgentMask | None) -> Any:
        rewards = thaw(results.rewards)
        if mask is None and NUMBERS.issuperset(map(type, rewards)):
            return np.array(rewards, _FLOAT)
        for env, own in zip(results.ids, rewards, strict=True):
            for reward in own.values() if type(own) is dict else [own]:
                if reward is None or isinstance(reward, str | bytes):
                    self._warn_once(
                        "reward",
                        f"env {env} returned the reward {reward!r}, which is not a number and "
                        f"counts as {np.asarray(reward, _FLOAT)}. Make its step() return a float.",
                    )
        return float_array(rewards) if mask is None else by_agent(rewards, mask, np.float64)

    def copy_out(self, row: Results) -> Results | None:
        """A row with no part in the buffer, or `None` if that has just been closed."""
        (env,), (slot,) = row.ids, row.slots
        if slot == NO_SLOT:
            return row
        try:
            obs = {env: freeze(self._observation(row, env, slot), self.is_local)}
        except SerializationError:  # The step has reported that.
            obs = {}
        except ClosedError:
            return None
        return row._replace(slots=bytes([NO_SLOT]), obs=obs)

    def _blame(self, results: Results, error: SerializationError) -> SerializationError:
        for env in unreadable_envs(results)[:1]:
            error.args = (f"{error} (in the result of env {env})",)
            add_note(error, "The other envs' results are in batch.last.")
        return error

    def _count_misses(self, results: Results) -> None:
        """The first observation need not be the usual kind: `reset` often has another dtype."""
        is_miss = 2 * results.slots.count(NO_SLOT) > len(results.ids)
        self._misses = self._misses + 1 if is_miss else 0
        if self._misses > self._patience:
            self._find_layout(results)

    def _find_layout(self, results: Results) -> None:
        """Start a buffer for the kind of observation that `results` had to carry."""
        rows = zip(results.ids, results.slots, results.flags, strict=True)
        carried = {bool(flags & WAS_RESET): env for env, slot, flags in rows if slot == NO_SLOT}
        if not carried or (memory := self._memory) is None:
            return
        obs = thaw(results.obs.get(carried[min(carried)]))
        layout = learn_layout(obs, self.observation_space)
        with self._lock, suppress(OSError):  # With no room to map it, messages carry everything.
            self._misses, self._patience = 0, 2 * self._patience + 1
            old, count = self.buffer, len(self._buffers)
            # By their text, for the order of a dict's keys is part of a layout.
            if layout and count < _MOST_BUFFERS and repr(layout) != repr(old and old.layout):
                slots = range(count * SLOTS, (count + 1) * SLOTS)
                new = ObsBuffer(memory, layout, len(self._ids), old.end if old else 0, slots)
                self.buffer = new
                self._buffers += [new]
        if self.buffer:
            self._share(self.buffer)

    def _check_one_api(self) -> None:
        if len(self._api_examples) > 1:
            examples = sorted((env, name) for name, env in self._api_examples.items())
            found = ", ".join(f"env {env} is {name!r}" for env, name in examples)
            raise TypeError(f"a batch takes envs of one API, but {found}; wrap them to agree")

    def warn_of_globals(self, ids: list[int]) -> None:
        self._warn_once(
            "globals",
            f"{name_envs(ids)} share a process, and use its global random streams, so their "
            "episodes depend on each other and on the layout, not only on their seeds. Pass "
            "isolate_rng=True.",
        )

    def _warn_of_dtypes(self, ids: list[int], dtypes: list[Any]) -> None:
        ((usual, _),) = Counter(dtypes).most_common(1)
        env, dtype = next(pair for pair in zip(ids, dtypes, strict=True) if pair[1] != usual)
        self._warn_once(
            "dtype",
            f"env {env} returned an observation of {dtype} where others have {usual}, so they are "
            "left a tuple by env, not stacked. Make reset() and step() return one dtype, with "
            "astype().",
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            log.warning("%s", message)


def unreadable_envs(results: Results) -> list[int]:
    """Those whose rows have a value that cannot be unpickled here."""
    rows = results.by_env().items()
    return [e for e, row in rows if not _can_thaw([row.rewards, row.obs, row.infos, row.extras])]


def readable(results: Results) -> Results:
    """`results`, which have nothing in a slot, less the values that cannot be unpickled."""
    columns: list[dict[int, Any]] = [results.obs, results.infos, results.extras]
    obs, infos, extras = ({e: v for e, v in each.items() if _can_thaw(v)} for each in columns)
    rewards = [reward if _can_thaw(reward) else np.nan for reward in results.rewards]
    return results._replace(rewards=rewards, obs=obs, infos=infos, extras=extras)


def _can_thaw(frozen: Frozen) -> bool:
    try:
        thaw(frozen)
    except SerializationError:
        return False
    return True
