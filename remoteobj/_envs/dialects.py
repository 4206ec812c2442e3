"""The env APIs. A dialect says how to seed, reset and step an env, and how to read the results."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from remoteobj._host.paths import get_path, has_path, layers

Transition = tuple[Any, Any, Any, Any, Any]  # obs, reward, terminated, truncated, info
_SEQUENCES = (tuple, list)
_FLOATS = (float, np.floating)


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
        """Whether a seed goes to `reset(seed=...)`, to `env.seed(...)` before it, or nowhere."""
        names = _reset_parameters(env, "seed")
        if "seed" in names:
            return "reset"
        return "seed" if _has_seed_method(env) else "reset" if "**" in names else None

    def reset(self, env: Any, **kwargs: Any) -> Any:
        """Start an episode of `env`. `kwargs` has `seed` and `options` unless they are `None`."""
        if (options := kwargs.get("options")) is not None:
            names = _reset_parameters(env, "options")
            if "options" in names or "**" in names:
                kwargs = _named_options(env, options) | kwargs
            else:
                kwargs |= kwargs.pop("options")
        return env.reset(**kwargs)

    def step(self, env: Any, action: Any) -> Any:
        """Take one `action` in `env`."""
        return env.step(action)

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        """Return `obs, info` from the `result` of a reset of `env`."""
        return expect(result, 2, "reset")  # type: ignore[no-any-return]

    def read_step(self, env: Any, result: Any) -> Transition:
        """Return `obs, reward, terminated, truncated, info` from a `result` of stepping `env`."""
        return expect(result, 5, "step")  # type: ignore[no-any-return]


class SeededByReset(Dialect):
    """For the drop-ins, whose originals give the seed to `reset(**kwargs)`."""

    def seeded_by(self, env: Any) -> Literal["reset", "seed"] | None:
        return "reset" if "**" in _reset_parameters(env, "seed") else super().seeded_by(env)


class Gym(Dialect):
    tells_truncation = False
    is_guess = False  # It was detected, and not asked for.

    def seeded_by(self, env: Any) -> Literal["reset", "seed"] | None:
        return "seed" if _has_seed_method(env) else super().seeded_by(env)

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        return result, {}

    def read_step(self, env: Any, result: Any) -> Transition:
        obs, reward, done, info = expect(result, 4, "step")
        if done is False:
            return obs, reward, False, False, info
        has_discount = isinstance(done, _FLOATS) and isinstance(info, np.ndarray)
        if self.is_guess and (has_discount or is_time_step(result)):
            raise wrong_api(f"step() returned {result!r:.200}, which is not Gym's four values")
        done = bool(np.all(list(done.values()) if isinstance(done, Mapping) else done))
        cut = done and isinstance(info, Mapping) and bool(info.get("TimeLimit.truncated"))
        return obs, reward, done and not cut, cut, info


class EitherGym(SeededByReset):
    """For an env of old Gym's class, which may have either API, where Gymnasium's is asked for."""

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        return result if is_pair(result) else (result, {})

    def read_step(self, env: Any, result: Any) -> Transition:
        is_old = isinstance(result, _SEQUENCES) and len(result) == 4
        return (Gym() if is_old else Dialect()).read_step(env, result)


class TextWorld(Gym):
    forgets_seed_on_load = reward_is_total = True

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        if isinstance(result, dict):  # A raw env's GameState.
            return result, {}
        return expect(result, 2, "reset")  # type: ignore[no-any-return]

    def read_step(self, env: Any, result: Any) -> Transition:
        raw = isinstance(result, tuple) and len(result) == 3
        return super().read_step(env, (*result, {}) if raw else result)


class PettingZoo(Dialect):
    def step(self, env: Any, action: Any) -> Any:
        if not isinstance(action, Mapping):
            raise TypeError(f"a PettingZoo env takes a dict of actions by agent, not {action!r}")
        known = getattr(env, "possible_agents", action)
        if unknown := [agent for agent in action if agent not in known]:
            raise ValueError(f"got actions for {unknown}, but the agents are {list(known)}")
        # The batch has a column for every agent, including those that have left this env.
        return env.step({agent: action[agent] for agent in env.agents if agent in action})

    def read_step(self, env: Any, result: Any) -> Transition:
        obs, rewards, terminated, truncated, infos = expect(result, 5, "step")
        return dict(obs), dict(rewards), dict(terminated), dict(truncated), dict(infos)


class Smac(Dialect):
    tells_truncation = False

    def seeded_by(self, env: Any) -> None:
        return None

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        return self._observe(env), {}

    def read_step(self, env: Any, result: Any) -> Transition:
        reward, done, info = expect(result, 3, "step")
        cut = bool(done and info and (info.get("episode_limit") or info.get("TimeLimit.truncated")))
        return self._observe(env), reward, bool(done) and not cut, cut, info

    def _observe(self, env: Any) -> dict[str, Any]:
        parts = "obs", "state", "avail_actions"
        return {name: _array_if_regular(get_path(env, f"get_{name}")()) for name in parts}


class DmEnv(Dialect):
    def seeded_by(self, env: Any) -> Literal["reset", "seed"] | None:
        return super().seeded_by(env) or ("reset" if _random_state(env) else None)

    def reset(self, env: Any, **kwargs: Any) -> Any:
        if "seed" in kwargs and Dialect.seeded_by(self, env) is None:
            _random_state(env).seed(kwargs.pop("seed"))
        return super().reset(env, **kwargs)

    def read_reset(self, env: Any, result: Any) -> tuple[Any, Any]:
        *_, obs = expect(result, 4, "reset")
        return obs, {}

    def read_step(self, env: Any, result: Any) -> Transition:
        step_type, reward, discount, obs = expect(result, 4, "step")
        is_last = bool(step_type == 2)
        terminated = is_last and not np.any(discount)
        reward = 0.0 if reward is None else reward
        return obs, reward, terminated, is_last and not terminated, {"discount": discount}


DIALECTS: dict[str, type[Dialect]] = {
    "gymnasium": Dialect,
    "gym": Gym,
    "textworld": TextWorld,
    "pettingzoo": PettingZoo,
    "smac": Smac,
    "dm_env": DmEnv,
}


def expect(result: Any, count: int, method: str) -> Any:
    if not isinstance(result, _SEQUENCES) or len(result) != count:
        raise wrong_api(f"{method}() returned {shape_of(result)}, where its API has {count} values")
    return result


def shape_of(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"


def wrong_api(finding: str) -> TypeError:
    names = ", ".join(map(repr, DIALECTS))
    return TypeError(f"{finding}. Pass api= with one of {names}, or a Dialect subclass.")


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)


def is_time_step(result: Any) -> bool:
    """Whether `result` has named fields in the style of dm_env's."""
    return {"reward", "discount"}.issubset(getattr(result, "_fields", ()))


def _random_state(env: Any) -> Any:
    """Where dm_control's suite and composer envs keep theirs."""
    found = (get_path(env, path) for path in ("task.random", "random_state") if has_path(env, path))
    return next((each for each in found if isinstance(each, np.random.RandomState)), None)


def _array_if_regular(value: Any) -> Any:
    try:
        return np.asarray(value)
    except ValueError:  # Agents of different shapes.
        return tuple(map(np.asarray, value))


def _parameters(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Compiled code may not say.
        return ["seed", "options"]
    return ["**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters]


def _reset_parameters(env: Any, keyword: str) -> list[str]:
    """Those of the `reset` that `keyword` would reach, as a wrapper's `**kwargs` passes it on."""
    names = []
    for layer in layers(env):
        names = _parameters(layer.reset) if hasattr(layer, "reset") else []
        if keyword in names or "**" not in names:
            break
    return names


def required_by_reset(env: Any) -> dict[str, None]:
    """`None` for each of `seed` and `options` that the env's `reset` has without a default."""
    required: dict[str, None] = {}
    for layer in layers(env):
        try:
            parameters = inspect.signature(layer.reset).parameters.values()
        except (AttributeError, TypeError, ValueError):
            break
        names = (each.name for each in parameters if each.default is each.empty)
        required |= dict.fromkeys({"seed", "options"}.intersection(names))
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return required


def _named_options(env: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those for which a `reset` has a parameter, when it has `**kwargs` in place of `options`."""
    named = set()
    for layer in layers(env):
        names = _parameters(layer.reset) if hasattr(layer, "reset") else []
        if "options" in names or "**" not in names:
            break
        named.update(names)
    return {name: options[name] for name in named if name in options}


def may_ignore_seed(dialect: Dialect, env: Any) -> bool:
    """Whether a seed for `reset` ends up in a `**kwargs`, in an env that also has `seed()`."""
    if type(dialect).seeded_by not in (Dialect.seeded_by, SeededByReset.seeded_by):
        return False
    names = _parameters(layers(env)[-1].reset)
    return "**" in names and "seed" not in names and _has_seed_method(env)


def _has_seed_method(env: Any) -> bool:
    return (
        has_path(env, "seed")
        and callable(seed := get_path(env, "seed"))
        and bool(_parameters(seed))
    )
