"""The APIs that envs have. A *dialect* translates one of them into Gymnasium's.

It says how to seed, reset and step an env, and how to read the results, so the rest of the library
knows only Gymnasium's five values. To support another API, write a subclass of `Dialect`, name it
in `DIALECTS`, and have `detection.py` recognise its envs.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from remoteobj._envs.signatures import (
    ANY_KEYWORD,
    has_seed_method,
    own_reset_parameters,
    required_by_reset,
    reset_parameters,
    takes_options_by_name,
)
from remoteobj._envs.textworld_limit import StepLimits
from remoteobj._host.paths import get_path, has_path, layers
from remoteobj._step.spaces import is_a, subspace

Transition = tuple[Any, Any, Any, Any, Any]  # obs, reward, terminated, truncated, info
_SEQUENCES = (tuple, list)
_FLOATS = (float, np.floating)
_LAST_STEP = 2  # dm_env's `StepType.LAST`.


class ResetKeywords(dict[str, Any]):
    """Options that are the very keyword arguments which a drop-in's original gives to `reset`."""


class Dialect:
    """How to talk to one kind of env. Pass a subclass as `api=` for an API that is not built in.

    The defaults are Gymnasium's; override what differs. Each env gets an instance of its own, in
    its worker. Calling and reading are separate, so that a `reset` or `step` which the user sends
    as a generic call can be read too.
    """

    tells_truncation: bool = True
    """Whether a `Step` unpacks as five values, not four."""

    forgets_seed_on_load: bool = False
    """Whether the env must be given its seed again after each `load`."""

    reward_is_total: bool = False
    """Whether each reward is the episode's score so far, which must not be added up."""

    def seeded_by(self, env: Any) -> Literal["reset", "seed"] | None:
        """Say how `env` takes a seed.

        Args:
            env: The env, as its factory returned it.

        Returns:
            `"reset"` for `reset(seed=...)`, `"seed"` for a call of `env.seed(...)` before the
            reset, or `None` if the env takes no seed.
        """
        if has_seed_method(env):
            # A wrapper that names `seed` only passes it on, to a `**kwargs` that may ignore it.
            innermost = own_reset_parameters(layers(env)[-1])
            if ANY_KEYWORD in innermost and "seed" not in innermost:
                return "seed"
        names = reset_parameters(env, "seed")
        if "seed" in names:
            return "reset"
        if has_seed_method(env):
            return "seed"
        return "reset" if ANY_KEYWORD in names else None

    def reset(self, env: Any, **kwargs: Any) -> Any:
        """Start an episode, and return whatever the env returns.

        Args:
            env: The env to reset.
            **kwargs: `seed` and `options`, each unless it is `None`.
        """
        options = kwargs.get("options")
        if isinstance(options, ResetKeywords):
            del kwargs["options"]
            kwargs = required_by_reset(env) | options | kwargs
        elif options is not None and takes_options_by_name(env, options):
            del kwargs["options"]
            kwargs = required_by_reset(env) | kwargs | dict(options)
        return env.reset(**kwargs)

    def step(self, env: Any, action: Any) -> Any:
        """Take one step, and return whatever the env returns.

        Args:
            env: The env to step.
            action: This env's item of the batch's actions.
        """
        return env.step(action)

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        """Return `obs, info` for a reset.

        Args:
            env: The env that was reset.
            result: What the reset returned.
        """
        return expect(self, result, 2, "reset")  # type: ignore[no-any-return]

    def read_step(self, env: Any, result: Any) -> Transition:
        """Return `obs, reward, terminated, truncated, info` for a step.

        Args:
            env: The env that was stepped.
            result: What the step returned.
        """
        return expect(self, result, 5, "step")  # type: ignore[no-any-return]


class ForDropIn:
    """A base of each drop-in's dialect. Its errors must not advise `api=`, which drop-ins lack."""


class DropInGymnasium(Dialect, ForDropIn):
    """As in the originals, a step reaches the env before its first reset, and after an ending."""


class SeededByReset(DropInGymnasium):
    """For the drop-ins whose originals give every seed to `reset`."""

    def seeded_by(self, env: Any) -> Literal["reset", "seed"] | None:
        return "reset"


class Gym(Dialect):
    """Gym before 0.26: `reset` returns the observation, and `step` returns four values."""

    tells_truncation = False
    is_guess = False  # It was detected, and not asked for.

    def seeded_by(self, env: Any) -> Literal["reset", "seed"] | None:
        return "seed" if has_seed_method(env) else super().seeded_by(env)

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        return result, {}

    def read_step(self, env: Any, result: Any) -> Transition:
        obs, reward, done, info = expect(self, result, 4, "step")
        if done is False:
            return obs, reward, False, False, info
        # dm_env also has four values: a step type, a reward, a discount and an observation.
        has_discount = isinstance(done, _FLOATS) and isinstance(info, np.ndarray)
        if self.is_guess and (has_discount or is_time_step(result)):
            raise wrong_api(f"step() returned {result!r:.200}, which is not Gym's four values")
        if isinstance(done, Mapping):  # By agent.
            done = list(done.values())
        done = bool(np.all(done))
        truncated = done and isinstance(info, Mapping) and bool(info.get("TimeLimit.truncated"))
        return obs, reward, done and not truncated, truncated, info


class EitherGym(Dialect):
    """For an env of old Gym's class, which may have either API, where Gymnasium's is asked for."""

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        if not is_pair(result):
            return result, {}
        # The observation itself may be a pair that ends in a dict.
        space = getattr(env, "observation_space", None)
        if is_a(subspace(space, 1), "Dict") and not is_pair(result[0]):
            return result, {}
        return result[0], result[1]

    def read_step(self, env: Any, result: Any) -> Transition:
        if isinstance(result, _SEQUENCES) and len(result) == 4:
            return Gym().read_step(env, result)
        return super().read_step(env, result)


class DropInOldGym(EitherGym, DropInGymnasium):
    """As in Stable-Baselines3, an env whose own `reset` names no seed has the API of Gym 0.21."""

    def seeded_by(self, env: Any) -> Literal["reset", "seed"] | None:
        if "seed" not in own_reset_parameters(layers(env)[-1]) and has_seed_method(env):
            return "seed"
        return super().seeded_by(env)

    def reset(self, env: Any, **kwargs: Any) -> Any:
        keywords = kwargs.pop("options", {})  # These are `ResetKeywords`.
        options = keywords.get("options")
        names = own_reset_parameters(layers(env)[-1])
        if "seed" in names:
            kwargs.setdefault("seed", None)
        if self.seeded_by(env) != "reset":
            if options is not None:
                message = f"the reset() of Gym 0.21 takes no options, and is not given {options!r}"
                warnings.warn(message, stacklevel=1)
        elif options is not None or "options" in names:
            kwargs["options"] = options
        return env.reset(**kwargs)


class TextWorld(Gym):
    """TextWorld and ALFWorld, raw or in Gym's form. Each reward is the game's score so far."""

    forgets_seed_on_load = True
    reward_is_total = True
    _limits: StepLimits | None = None

    def step(self, env: Any, action: Any) -> Any:
        return self._limits_of(env).step(env, action)

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        if isinstance(result, dict):  # A raw env's GameState.
            return result, {}
        return expect(self, result, 2, "reset")  # type: ignore[no-any-return]

    def read_step(self, env: Any, result: Any) -> Transition:
        if isinstance(result, tuple) and len(result) == 3:  # From a raw env.
            result = (*result, {})
        obs, score, terminated, truncated, info = super().read_step(env, result)
        if terminated and self._limits_of(env).have_cut_episode():
            return obs, score, False, True, info
        return obs, score, terminated, truncated, info

    def _limits_of(self, env: Any) -> StepLimits:
        if self._limits is None:
            self._limits = StepLimits(env)
        return self._limits


class DropInTextWorld(TextWorld, ForDropIn):
    """For the drop-ins for TextWorld's own batches."""


class PettingZoo(Dialect):
    """PettingZoo's parallel API, in which each action and each result is a dict by agent."""

    def step(self, env: Any, action: Any) -> Any:
        if not isinstance(action, Mapping):
            raise TypeError(f"a PettingZoo env takes a dict of actions by agent, not {action!r}")
        known = getattr(env, "possible_agents", action)
        unknown = [agent for agent in action if agent not in known]
        if unknown:
            raise ValueError(f"got actions for {unknown}, but the agents are {list(known)}")
        # The batch has a column for every agent, including those that have left this env.
        return env.step({agent: action[agent] for agent in env.agents if agent in action})

    def read_step(self, env: Any, result: Any) -> Transition:
        obs, rewards, terminated, truncated, infos = expect(self, result, 5, "step")
        return dict(obs), dict(rewards), dict(terminated), dict(truncated), dict(infos)


class Smac(Dialect):
    """SMAC's API, in which `step` returns no observation, and the env has methods that do."""

    tells_truncation = False

    def seeded_by(self, env: Any) -> None:
        return None

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        return self._observe(env), {}

    def read_step(self, env: Any, result: Any) -> Transition:
        reward, done, info = expect(self, result, 3, "step")
        truncated = False
        if done and info:
            truncated = bool(info.get("episode_limit") or info.get("TimeLimit.truncated"))
        terminated = bool(done) and not truncated
        return self._observe(env), reward, terminated, truncated, info

    def _observe(self, env: Any) -> dict[str, Any]:
        obs = {}
        for name in "obs", "state", "avail_actions":
            method = get_path(env, f"get_{name}")
            obs[name] = _array_if_regular(method())
        return obs


class DmEnv(Dialect):
    """dm_env's API, in which both `reset` and `step` return a `TimeStep`."""

    def seeded_by(self, env: Any) -> Literal["reset", "seed"] | None:
        route = super().seeded_by(env)
        if route is None and task_random_state(env):
            return "reset"  # The `reset` below takes the seed, and seeds that random state.
        return route

    def reset(self, env: Any, **kwargs: Any) -> Any:
        if "seed" in kwargs and Dialect.seeded_by(self, env) is None:
            seed = kwargs.pop("seed")
            task_random_state(env).seed(seed)
        return super().reset(env, **kwargs)

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        *_, obs = expect(self, result, 4, "reset")
        return obs, {}

    def read_step(self, env: Any, result: Any) -> Transition:
        step_type, reward, discount, obs = expect(self, result, 4, "step")
        is_last = bool(step_type == _LAST_STEP)
        terminated = is_last and not np.any(discount)
        truncated = is_last and not terminated
        if reward is None:
            reward = 0.0
        return obs, reward, terminated, truncated, {"discount": discount}


# By the name that `api=` takes.
DIALECTS: dict[str, type[Dialect]] = {
    "gymnasium": Dialect,
    "gym": Gym,
    "textworld": TextWorld,
    "pettingzoo": PettingZoo,
    "smac": Smac,
    "dm_env": DmEnv,
}


def expect(dialect: Dialect, result: Any, count: int, method: str) -> Any:
    """Return the `result` of the env's `method` if it has `count` values, and otherwise raise."""
    if isinstance(result, _SEQUENCES) and len(result) == count:
        return result
    finding = f"{method}() returned {_describe_result(result)}, where its API has {count} values"
    if isinstance(dialect, ForDropIn):
        raise TypeError(
            f"{finding}. Wrap the env so that it returns those, or use remoteobj.AsyncBatch, "
            "which takes envs of other APIs."
        )
    raise wrong_api(finding)


def check_flags(dialect: Dialect, terminated: Any, truncated: Any) -> None:
    """Refuse flags by agent that one bool cannot stand for. A batch takes lists, a drop-in none."""
    for flag in terminated, truncated:
        is_many = isinstance(flag, (*_SEQUENCES, np.ndarray)) and np.size(flag) != 1
        if isinstance(flag, Mapping) or (is_many and isinstance(dialect, ForDropIn)):
            raise TypeError(
                f"step() returned {flag!r:.80} for terminated or truncated. Wrap the env so that "
                "it returns one bool for each, which says whether its whole episode is over."
            )


def _describe_result(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"


def wrong_api(finding: str) -> TypeError:
    """The error for an env that does not fit its dialect. `finding` says what the env did."""
    names = ", ".join(repr(name) for name in DIALECTS)
    return TypeError(f"{finding}. Pass api= with one of {names}, or a Dialect subclass.")


def is_pair(value: Any) -> bool:
    """Whether `value` looks like `obs, info`."""
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)


def is_time_step(result: Any) -> bool:
    """Whether `result` has named fields in the style of dm_env's."""
    return {"reward", "discount"}.issubset(getattr(result, "_fields", ()))


def task_random_state(env: Any) -> Any:
    """The `RandomState` of one of dm_control's suite or composer envs, or else `None`."""
    for path in "task.random", "random_state":
        if has_path(env, path):
            found = get_path(env, path)
            if isinstance(found, np.random.RandomState):
                return found
    return None


def _array_if_regular(value: Any) -> Any:
    try:
        return np.asarray(value)
    except ValueError:  # Agents of different shapes.
        return tuple(np.asarray(item) for item in value)
