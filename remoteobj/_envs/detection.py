"""Finds out which API an env has, and so which dialect to use for it.

An extra `reset` or `step` would change the env's episodes, so the env is never called just to look.
Most envs are known by their base classes, which are compared by name so that no library is
imported. Any other env is `Undecided`, until its first real results show its API.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from remoteobj._envs.dialects import (
    DIALECTS,
    Dialect,
    DmEnv,
    DropInGymnasium,
    DropInOldGym,
    EitherGym,
    ForDropIn,
    Gym,
    PettingZoo,
    Smac,
    TextWorld,
    Transition,
    is_pair,
    is_time_step,
    wrong_api,
)
from remoteobj._host.paths import has_path, layers
from remoteobj._step.messages import Api

Bases = set[tuple[str, str]]  # The classes that an env is an instance of, by package and name.

_VECTOR_ENVS = {
    ("gymnasium", "VectorEnv"),
    ("gym", "VectorEnv"),
    ("gym", "VectorEnvWrapper"),
    ("stable_baselines3", "VecEnv"),
    ("baselines", "VecEnv"),
    ("tianshou", "BaseVectorEnv"),
    ("torch_ac", "ParallelEnv"),
    ("textworld", "AsyncBatchEnv"),
    ("textworld", "SyncBatchEnv"),
    ("textworld", "TextworldBatchGymEnv"),
    ("remoteobj", "Batch"),
    ("remoteobj", "BatchMethods"),
}
_TIME_STEP_FIELDS = "step_type", "reward", "discount", "observation"  # Those of dm_env.


def check_api(api: Any) -> type[Dialect] | None:
    """The dialect that a user's `api=` stands for, or `None` if it is to be detected."""
    if api is None or (isinstance(api, type) and issubclass(api, Dialect)):
        return api
    if not isinstance(api, str) or api not in DIALECTS:
        raise ValueError(str(wrong_api(f"unknown api {api!r}")))
    return DIALECTS[api]


def dialect_of(env: Any, asked: type[Dialect] | None) -> Dialect:
    """A new dialect for `env`, of the class that was `asked` for, if any.

    This goes by the env's outermost layer, because a wrapper may well translate between APIs.
    """
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(env).__mro__}
    if asked is None or asked in DIALECTS.values() or issubclass(asked, ForDropIn):
        _refuse_vector_env(env, bases)  # A user's own dialect may know what to do with one.
    if asked in (None, PettingZoo) and ("pettingzoo", "AECEnv") in bases:
        raise TypeError(
            "this is a turn-based PettingZoo env, and a batch needs a parallel one. Return its "
            "module's parallel_env(), or if there is none, "
            "pettingzoo.utils.turn_based_aec_to_parallel(env)."
        )
    is_drop_in = asked is not None and issubclass(asked, DropInGymnasium)
    if (asked is Dialect or is_drop_in) and ("gym", "Env") in bases:
        if not has_path(env, "render_mode"):  # The drop-ins read this attribute.
            layers(env)[-1].render_mode = None
        return DropInOldGym() if is_drop_in else EitherGym()
    if asked:
        return asked()
    return _detect(env, bases)


def _detect(env: Any, bases: Bases) -> Dialect:
    if not (has_path(env, "reset") and has_path(env, "step")):
        raise TypeError(
            f"the factory returned {env!r:.80}, which lacks reset() or step(). It must return the "
            "env; for one whose methods have other names, pass a Dialect subclass as api=."
        )
    if ("gymnasium", "Env") in bases:
        return Dialect()
    if ("dm_env", "Environment") in bases:
        return DmEnv()
    if any(package == "textworld" for package, _ in bases):
        return TextWorld()
    if ("pettingzoo", "ParallelEnv") in bases:
        return PettingZoo()
    if all(hasattr(type(env), f"get_{name}") for name in ("obs", "state", "avail_actions")):
        return Smac()
    if "possible_agents" in dir(env):
        return PettingZoo()
    return Undecided()


def _refuse_vector_env(env: Any, bases: Bases) -> None:
    """The envs inside a vector env end and reset one by one, which a single row cannot show."""
    is_single_game = ("textworld", "TextworldGymEnv") in bases  # A subclass of the batch env.
    if not bases.isdisjoint(_VECTOR_ENVS) and not is_single_game:
        raise TypeError(
            f"the factory returned a {type(env).__name__}, which is itself a vector env. Pass a "
            "factory for each single env, and use workers= to put several in one process."
        )


class Undecided(Dialect):
    """For an env of no known class. It learns the dialect from the first `reset` and `step`.

    A reset that returns `obs, info` leaves two candidates, Gymnasium and TextWorld, and then the
    first step decides. The runner switches to the dialect that is `found` as soon as there is one.
    """

    def __init__(self) -> None:
        self.found: Dialect | None = None
        self._reset_obs: Any = None

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        if is_pair(result):
            # Taken as `obs, info`. If it was one tuple observation, the first step will show.
            self._reset_obs = result[0]
            is_text = isinstance(result[0], str)  # Until then, text is taken to mean TextWorld.
            self.forgets_seed_on_load = is_text
            self.tells_truncation = not is_text
            return result[0], result[1]
        if getattr(result, "_fields", None) == _TIME_STEP_FIELDS:
            self.found = DmEnv()
        elif is_time_step(result) or _is_first_time_step(result):
            raise wrong_api(f"reset() returned {result!r:.200}, which is a time step")
        else:
            self.found = TextWorld() if type(result).__name__ == "GameState" else Gym()
            self.found.is_guess = True
        return self.found.read_reset(env, result)

    def read_step(self, env: Any, result: Any) -> Transition:
        length = len(result) if isinstance(result, (tuple, list)) else 0
        if length == 5 and not isinstance(result[1], Mapping):
            self.found = Dialect()
        elif length == 4 and (not is_pair(result[0]) or is_pair(self._reset_obs)):
            self.found = TextWorld()
            self.found.reward_is_total = False  # Others, such as ScienceWorld, share the shapes.
            self.found.is_guess = True
        else:
            raise wrong_api(
                f"cannot tell the API of {type(env).__name__}: reset() returned a pair that ends "
                f"in a dict, and step() returned {result!r:.200}"
            )
        return self.found.read_step(env, result)


def api_of(dialect: Dialect, env: Any) -> Api:
    """What the caller must know of an env that has this dialect."""
    return Api(
        name=_name_of(dialect),
        tells_truncation=bool(dialect.tells_truncation),
        by_agent=isinstance(dialect, PettingZoo),
        is_async=inspect.iscoroutinefunction(getattr(env, "step", None)),
    )


def _name_of(dialect: Dialect) -> str | None:
    """A name that is the same for all envs that may be in one batch."""
    if isinstance(dialect, (DropInGymnasium, EitherGym)):
        return "gymnasium"
    if type(dialect) is Undecided:
        return None
    for name, kind in DIALECTS.items():
        if type(dialect) is kind:
            return name
    return type(dialect).__name__


def _is_first_time_step(value: Any) -> bool:
    """Whether a bare tuple looks like dm_env's first time step: `0, None, None, observation`."""
    if type(value) is not tuple or len(value) != 4:
        return False
    step_type, reward, discount, obs = value
    is_first = isinstance(step_type, (int, np.integer)) and step_type == 0
    return is_first and reward is discount is None and isinstance(obs, (Mapping, np.ndarray))
