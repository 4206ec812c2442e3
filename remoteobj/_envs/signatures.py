"""Finds out from their signatures what an env's `reset` and `seed` can take.

Trying a call and catching its `TypeError` would hide the env's own errors, and might reset it
twice. A wrapper often passes `**kwargs` on, so most of these functions look through its layers.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from remoteobj._host.paths import get_path, has_path, layers

ANY_KEYWORD = "**"  # Stands for `**kwargs` among the names of parameters.


def own_reset_parameters(layer: Any) -> list[str]:
    """The parameters of this layer's `reset`, whatever it wraps."""
    return _parameters(layer.reset) if hasattr(layer, "reset") else []


def reset_parameters(env: Any, keyword: str) -> list[str]:
    """The parameters of the `reset` that `keyword` would reach through wrappers' `**kwargs`."""
    names = []
    for layer in layers(env):
        names = own_reset_parameters(layer)
        if keyword in names or ANY_KEYWORD not in names:
            break
    return names


def takes_options_by_name(env: Any, options: Mapping[str, Any]) -> bool:
    """Whether to pass the items of `options` to the env's `reset` as keyword arguments.

    That is so if `reset` names them all, or has no way to take them as one `options` argument.
    """
    named = set()
    for layer in layers(env):
        names = own_reset_parameters(layer)
        named.update(names)
        if "options" in names or ANY_KEYWORD not in names:
            break
    if "options" not in names and ANY_KEYWORD not in names:
        return True
    # An option that is called "seed" must not take the place of the env's seed.
    named -= {"seed", "options", ANY_KEYWORD}
    return bool(options) and named.issuperset(options)


def required_by_reset(env: Any) -> dict[str, None]:
    """`None` for each of `seed` and `options` that the env's `reset` has without a default."""
    required: dict[str, None] = {}
    for layer in layers(env):
        try:
            parameters = inspect.signature(layer.reset).parameters.values()
        except (AttributeError, TypeError, ValueError):
            break
        for parameter in parameters:
            if parameter.name in ("seed", "options") and parameter.default is parameter.empty:
                required[parameter.name] = None
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return required


def has_seed_method(env: Any) -> bool:
    """Whether the env has a `seed` that takes an argument. In some envs, it only returns one."""
    if not has_path(env, "seed"):
        return False
    seed = get_path(env, "seed")
    return callable(seed) and bool(_parameters(seed))


def _parameters(function: Any) -> list[str]:
    """The names of a function's parameters, with `ANY_KEYWORD` for its `**kwargs`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Compiled code may have no signature, so assume the usual.
        return ["seed", "options"]
    return [ANY_KEYWORD if each.kind is each.VAR_KEYWORD else each.name for each in parameters]
