"""Checking the arguments of a batch's methods, and giving each env its own item of them.

All of this runs before anything is sent, so a bad argument leaves the batch unchanged. An argument
may be an endless iterator, so no more of it is read than shows that it is too long.

Actions are in `actions.py`, ids of envs in `selection.py`, and a batch's options in `batches.py`.
"""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import islice
from typing import Any

import numpy as np

from remoteobj._step.seeds import env_seeds


def is_integer(value: object) -> bool:
    """Whether `value` is one of Python's or NumPy's integers, and not a bool."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def name_envs(ids: Sequence[int]) -> str:
    """Name some envs for a message, as in "env 3", "envs 0-7" or "envs 1, 4"."""
    if len(ids) == 0:
        return "no envs"
    if len(ids) == 1:
        return f"env {ids[0]}"
    if len(ids) > 2 and list(ids) == list(range(ids[0], ids[-1] + 1)):
        return f"envs {ids[0]}-{ids[-1]}"
    return "envs " + ", ".join(str(env) for env in ids)


def first_items(values: Any, most: int, what: str) -> list[Any]:
    """List up to `most + 1` items of `values`. The extra item shows that there are too many.

    `what` says in the plural what the items are, for an error's message.
    """
    is_scalar_array = isinstance(values, np.ndarray) and values.ndim == 0
    # These can be iterated, but that would not give an item for each env in a known order.
    is_misleading = isinstance(values, str | bytes | Mapping | Set)
    if is_scalar_array or is_misleading or not isinstance(values, Iterable):
        raise TypeError(f"expected a list of {what}, one for each env, not {values!r:.80}")
    return list(islice(values, most + 1))


def one_per_env(values: Any, count: int, what: str) -> list[Any]:
    """Return `values` as a list, which must have `count` items."""
    items = first_items(values, count, what)
    if len(items) <= count:
        found = len(items)
    elif isinstance(values, list | tuple | np.ndarray):
        found = len(values)
    else:
        raise ValueError(f"expected {count} {what}, one for each env, but got more than that")
    check_count(found, count, what)
    return items


def check_count(found: int, count: int, what: str) -> None:
    if found != count:
        raise ValueError(f"expected {count} {what}, one for each env, but got {found}")


def game_paths(files: Any, count: int) -> list[Any]:
    """Each env's game, as `plain_path` gives it."""
    return [plain_path(game) for game in one_per_env(files, count, "game files")]


def plain_path(value: Any) -> Any:
    """A path as a plain string, which is what games expect. Any other value is left alone."""
    if isinstance(value, os.PathLike | str):
        return str(os.fsdecode(value))
    return value


def options_for(options: Any, count: int) -> list[Any]:
    """Each env's options for a reset: from `None`, from one dict for all, or from a list."""
    if options is None or isinstance(options, Mapping):
        return [options] * count
    by_env = one_per_env(options, count, "dicts of options")
    if not all(item is None or isinstance(item, Mapping) for item in by_env):
        raise TypeError(f"options must be one dict, or one for each env, not {options!r:.80}")
    if any(item and "reset_mask" in item for item in by_env):
        raise ValueError("reset_mask goes in one dict of options for all envs, not in an env's own")
    return by_env


def split_reset_mask(options: Any, count: int) -> tuple[list[bool] | None, Any]:
    """Return Gymnasium's `reset_mask`, which says which envs to reset, and the other options."""
    if not isinstance(options, Mapping) or "reset_mask" not in options:
        return None, options
    others = dict(options)
    mask = np.asarray(others.pop("reset_mask"))
    if mask.dtype != np.bool_ or mask.ndim != 1:
        raise TypeError(f"reset_mask must have a bool for each env, not {mask!r:.80}")
    check_count(len(mask), count, "flags in reset_mask")
    return mask.tolist(), others or None


def seeds_for(seed: Any, ids: Sequence[int]) -> list[Any]:
    """The seed of each env in `ids`: derived from an integer or `None`, or taken from a list."""
    if isinstance(seed, np.ndarray) and seed.ndim == 0:
        seed = seed.item()
    if seed is None:
        return env_seeds(None, ids)
    if is_integer(seed):
        if seed < 0:
            raise ValueError(f"a seed must not be negative, got {seed}")
        return env_seeds(int(seed), ids)
    if not isinstance(seed, Iterable):
        raise TypeError(
            f"a seed is an integer, None, or a list with one for each env: not {seed!r}"
        )
    seeds = one_per_env(seed, len(ids), "seeds")
    if not all(each is None or is_integer(each) for each in seeds):
        raise TypeError(f"seeds must be integers, got {seeds!r:.200}")
    return [None if each is None else int(each) for each in seeds]
