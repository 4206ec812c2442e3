"""What a batch and its shards say to each other. A shard is the envs of one worker.

    ShardProxy ── step(ids, actions, slot, ...) ─────────> EnvShard
               <─ Results, or a ShardReport if more than stepping happened
               ── reset, seed, run, describe, rebuild ───>
               <─ ShardReport

Every value of the user's in here is frozen (see `_step/frozen.py`), so a message can be kept.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, TypedDict

from remoteobj._host.verbs import Verb
from remoteobj._step.frozen import Frozen
from remoteobj._step.obs_buffer import NO_SLOT
from remoteobj._wire.exceptions import Failure
from remoteobj._wire.serialize import plain

# The bits of an env's flags. An ordinary step has none. CRASHED stays the highest.
DONE, TERMINATED, TRUNCATED, REPLAYED, WAS_RESET, RAISED, CRASHED = 1, 2, 4, 8, 16, 32, 64

Timing = tuple[float, int]  # Seconds inside an env's `step`, in so many steps, as estimated.

Effect = Literal["load", "seed", "reset", "step"]


class Extras(TypedDict, total=False):
    """The parts of a result that most steps lack."""

    final_obs: Frozen  # With which an episode ended, if it was reset in the same step.
    final_info: Frozen
    terminated: Frozen  # By agent.
    truncated: Frozen
    error: Frozen  # The `Failure` of a step that ended the episode by raising.


@plain
class Results(NamedTuple):
    """One row for each of some envs: the only form of results. Never changed once sent.

    The first four fields have an item for each row. The rest are by env id, with gaps.
    """

    ids: list[int]
    slots: bytes | bytearray  # Where in the `ObsBuffer` the observation's arrays are, or NO_SLOT.
    flags: bytes | bytearray
    rewards: list[Frozen]
    obs: dict[int, Frozen]  # The whole observation, or a list of the parts that are not in a slot.
    infos: dict[int, Frozen]
    extras: dict[int, Extras]
    timings: dict[int, Timing]  # Only if this step was timed.

    def row(self, env: int, index: int | None = None) -> "Results":
        ids, slots, flags, rewards, obs, infos, extras, _ = self
        if index is None:
            index = env - ids[0]  # Ids are mostly consecutive.
            index = index if 0 <= index < len(ids) and ids[index] == env else ids.index(env)
        here = slice(index, index + 1)
        return Results(
            [env],
            slots[here],
            flags[here],
            rewards[here],
            {env: obs[env]} if env in obs else {},
            {env: infos[env]} if env in infos else {},
            {env: extras[env]} if env in extras else {},
            {},
        )

    def renumbered(self, env: int) -> "Results":
        """This one row, as another env's."""
        columns: list[dict[int, Frozen]] = [self.obs, self.infos, self.extras]
        obs, infos, extras = (dict(zip([env], column.values(), strict=False)) for column in columns)
        return self._replace(ids=[env], obs=obs, infos=infos, extras=extras)

    def by_env(self) -> "dict[int, Results]":
        return {env: self.row(env, index) for index, env in enumerate(self.ids)}


results_from = partial(tuple.__new__, Results)  # `Results(*fields)`, at a third of the cost.


def blank_results(ids: Iterable[int]) -> Results:
    """What envs have to show before their first reset."""
    ids = list(ids)
    slots, flags = bytes([NO_SLOT]) * len(ids), bytes(len(ids))
    return Results(ids, slots, flags, [0.0] * len(ids), {}, {}, {}, {})


def join(parts: Iterable[Results]) -> Results:
    """The rows of all `parts`, one after another."""
    joined: Results = results_from(([], bytearray(), bytearray(), [], {}, {}, {}, {}))
    ids, slots, flags, rewards, obs, infos, extras, _ = joined
    for part in parts:
        ids += part.ids
        slots += part.slots
        flags += part.flags
        rewards += part.rewards
        obs |= part.obs
        infos |= part.infos
        extras |= part.extras
    return joined


def reset_in_same_step(ending: Results, beginning: Results) -> Results:
    """One env's row from the last of an episode and the first of the next, neither in a slot."""
    (env,) = ending.ids
    final = Extras(final_obs=ending.obs.get(env), final_info=ending.infos.get(env, {}))
    return beginning._replace(
        flags=bytes([ending.flags[0] | WAS_RESET]),
        rewards=ending.rewards,
        extras={env: ending.extras.get(env, Extras()) | final},
    )


def was_stepped(flags: int) -> bool:
    """Whether the env's own `step` produced a row with these flags."""
    return not flags & (REPLAYED | RAISED | CRASHED) and flags != WAS_RESET


class Api(NamedTuple):
    """What the caller must know of an env's dialect."""

    name: str | None  # `None` until a plain class has shown which it is.
    tells_truncation: bool
    by_agent: bool
    reward_is_total: bool = False
    is_async: bool = False


class SeedState(NamedTuple):
    value: int  # The last seed that the env was given.
    is_new: bool  # No reset has used it yet.


@dataclass(slots=True)
class ShardReport:
    """The answer to anything but a clean step. It speaks of the envs that the command was for."""

    results: Results
    values: dict[int, Frozen] = field(default_factory=dict)
    errors: dict[int, Failure] = field(default_factory=dict)
    effects: dict[int, Effect] = field(default_factory=dict)  # What a generic command really did.
    seeds: dict[int, SeedState] = field(default_factory=dict)
    needs_reset: list[int] = field(default_factory=list)
    unseedable: list[int] = field(default_factory=list)
    apis: dict[Api, int] = field(default_factory=dict)  # With the first env that has each.
    uses_globals: bool = False  # A seeded env was seen to use the random streams of its process.


class EnvCommand(NamedTuple):
    """A generic command for one env."""

    verb: Verb
    path: str
    arguments: Frozen  # Positional and keyword ones, as a pair.
    keep: int = 0  # See `Call.keep`.


class ResetArguments(NamedTuple):
    seed: int | None
    options: Frozen


class EnvState(NamedTuple):
    """What a rebuilt env needs in order to carry on."""

    commands: list[EnvCommand]
    seed: int | None
    kept_options: Frozen
    last: Results | None  # Its latest row, with nothing in a slot; `None` if it needs a reset.
    tells_truncation: bool  # A rebuilt plain class has yet to show that again.
    has_ended: bool  # Its worker was recycled, and its next step is to reset it.
