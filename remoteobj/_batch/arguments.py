"""Checks on what users pass, made before anything is sent."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import islice, pairwise
from typing import Any, Literal

import numpy as np

from remoteobj._step.seeds import env_seeds
from remoteobj._system.cores import usable_cores
from remoteobj._workers.backend import Factory

AutoReset = bool | Literal["next_step", "same_step"]
OnError = Literal["raise", "truncate"]
Workers = int | Literal["auto"] | None

_MOST_ENVS = 1_000_000


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _listed(values: Any, what: str, most: int) -> list[Any]:
    """The first items of `values`: one more than `most` shows that there are too many."""
    scalar = isinstance(values, np.ndarray) and values.ndim == 0
    if (
        scalar
        or isinstance(values, str | bytes | Mapping | Set)
        or not isinstance(values, Iterable)
    ):
        raise TypeError(f"expected a list of {what}, one for each env, not {values!r:.80}")
    return list(islice(values, most + 1))


def one_per_env(values: Any, count: int, what: str) -> list[Any]:
    items = _listed(values, what, count)
    if len(items) > count and not isinstance(values, list | tuple | np.ndarray):
        raise ValueError(f"expected {count} {what}, one for each env, but got more than that")
    check_count(len(values if len(items) > count else items), count, what)
    return items


def check_count(found: int, count: int, what: str) -> None:
    if found != count:
        raise ValueError(f"expected {count} {what}, one for each env, but got {found}")


def game_paths(files: Any, count: int) -> list[Any]:
    """Paths as plain strings, which is what games expect. Anything else is left alone."""
    files = one_per_env(files, count, "game files")
    return [str(os.fsdecode(f)) if isinstance(f, os.PathLike | str) else f for f in files]


def options_for(options: Any, count: int) -> list[Any]:
    if options is None or isinstance(options, Mapping):
        return [options] * count
    each = one_per_env(options, count, "dicts of options")
    if not all(item is None or isinstance(item, Mapping) for item in each):
        raise TypeError(f"options must be one dict, or one for each env, not {options!r:.80}")
    if any(item and "reset_mask" in item for item in each):
        raise ValueError("reset_mask goes in one dict of options for all envs, not in an env's own")
    return each


def split_reset_mask(options: Any, count: int) -> tuple[list[bool] | None, Any]:
    """Gymnasium's `reset_mask`, which says which envs to reset, and the other options."""
    if not isinstance(options, Mapping) or "reset_mask" not in options:
        return None, options
    others = dict(options)
    mask = np.asarray(others.pop("reset_mask"))
    if mask.dtype != np.bool_ or mask.ndim != 1:
        raise TypeError(f"reset_mask must have a bool for each env, not {mask!r:.80}")
    check_count(len(mask), count, "flags in reset_mask")
    return mask.tolist(), others or None


def seeds_for(seed: Any, ids: Sequence[int]) -> list[Any]:
    """The seed of each env in `ids`, from a root, from `None`, or from a list of them."""
    if isinstance(seed, np.ndarray) and seed.ndim == 0:
        seed = seed.item()
    if seed is None or is_integer(seed):
        if seed is not None and seed < 0:
            raise ValueError(f"a seed must not be negative, got {seed}")
        return env_seeds(None if seed is None else int(seed), ids)
    if not isinstance(seed, Iterable):
        raise TypeError(
            f"a seed is an integer, None, or a list with one for each env: not {seed!r}"
        )
    seeds = one_per_env(seed, len(ids), "seeds")
    if not all(each is None or is_integer(each) for each in seeds):
        raise TypeError(f"seeds must be integers, got {seeds!r:.200}")
    return [None if each is None else int(each) for each in seeds]


def check_factories(env_fns: Any) -> list[Factory]:
    factories = _listed(env_fns, "functions that build an env", _MOST_ENVS)
    if not factories:
        raise ValueError("a batch needs at least one env")
    if len(factories) > _MOST_ENVS:
        raise ValueError(f"a batch takes at most {_MOST_ENVS:,} envs, and env_fns has more")
    kinds = list(map(type, factories))
    for kind in dict.fromkeys(kinds):
        # TextWorld's wrappers are callable, so that alone does not make one a factory.
        index = kinds.index(kind)
        if not callable(factories[index]) or (hasattr(kind, "step") and hasattr(kind, "reset")):
            raise TypeError(
                f"env_fns[{index}] is a {kind.__name__}, not a factory: pass a function "
                "that builds the env, such as `lambda: gymnasium.make(...)`"
            )
    return factories


def reset_mode(auto_reset: Any) -> str | None:
    if isinstance(auto_reset, bool | np.bool_):
        return "next_step" if auto_reset else None
    if auto_reset not in ("next_step", "same_step"):
        raise ValueError(
            f'auto_reset must be False, True, "next_step" or "same_step", not {auto_reset!r}'
        )
    return str(auto_reset)


def truncates(on_error: Any) -> bool:
    if on_error not in ("raise", "truncate"):
        raise ValueError(f'on_error must be "raise" or "truncate", not {on_error!r}')
    return bool(on_error == "truncate")


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_recycle_after(episodes: Any) -> int | None:
    if episodes is not None and (not is_integer(episodes) or episodes < 1):
        raise ValueError(f"recycle_after must be 1 or more episodes, or None, not {episodes!r}")
    return None if episodes is None else int(episodes)


def check_use_caller(use_caller: Any, on_crash: Any, **limits: Any) -> bool:
    others = {name: limit is not None for name, limit in limits.items()}
    others['on_crash="restart"'] = on_crash == "restart"
    if check_flag("use_caller", use_caller) and any(others.values()):
        raise ValueError(
            f"use_caller=True cannot go with {next(filter(others.get, others))}: the envs in your "
            "own process can be neither killed nor restarted. Leave one of the two out"
        )
    return bool(use_caller)


def count_shards(envs: int, workers: Any, use_caller: bool) -> int:
    if workers is None:
        return envs
    if isinstance(workers, str) and workers == "auto":
        return min(usable_cores(), envs)
    if not is_integer(workers) or workers < 1:
        raise ValueError(f'workers must be 1 or more, "auto" or None, not {workers!r}')
    return min(int(workers) + use_caller, envs)


def spread(envs: int, shards: int) -> list[range]:
    """The ids of each shard's envs."""
    size, extra = divmod(envs, shards)
    starts = [index * size + min(index, extra) for index in range(shards + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]


def select(key: Any, ids: Sequence[int], members: Set[int], total: int) -> list[int]:
    """The envs that `key` picks from `ids`. Numbers are ids in the whole batch of `total`."""
    if isinstance(key, slice):
        return _select_slice(key, ids, members, total)
    if type(key) is tuple and len(key) == 1:  # As from `np.where`.
        (key,) = key
    if hasattr(type(key), "__array__"):
        key = np.asarray(key).tolist()
    if type(key) is list and {*map(type, key)} == {int} and len(members & {*key}) == len(key):
        return key  # The usual case, quickly.
    items = list(islice(key, total + 1)) if isinstance(key, Iterable) else [key]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        flags = one_per_env(key if isinstance(key, list) else items, len(ids), "flags in the mask")
        return [env for env, wanted in zip(ids, flags, strict=True) if wanted]
    chosen = [env_id(item, members, total) for item in items]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"an env id is repeated in {chosen}")
    return chosen


def _select_slice(key: slice, ids: Sequence[int], members: Set[int], total: int) -> list[int]:
    if key in (slice(None), slice(None, None, -1)):
        return sorted(ids)[key]
    wanted = range(total)[key]
    for env in wanted:
        if env not in members:
            raise IndexError(
                f"the slice has env {env}, which is not in the view of {name_envs(ids)}. Its "
                "bounds are ids in the whole batch, not positions in the view."
            )
    return list(wanted)


def env_id(item: Any, ids: Set[int], total: int) -> int:
    if not is_integer(item):
        raise TypeError(f"an env id is an integer, not {item!r}")
    env = int(item) + total if item < 0 else int(item)
    if env not in ids:
        known = f"a batch of {total}" if len(ids) == total else f"the view of envs {sorted(ids)}"
        raise IndexError(f"there is no env {item} in {known}")
    return env


def name_envs(ids: Sequence[int]) -> str:
    if len(ids) < 2:
        return f"env {ids[0]}" if ids else "no envs"
    if len(ids) > 2 and list(ids) == list(range(ids[0], ids[-1] + 1)):
        return f"envs {ids[0]}-{ids[-1]}"
    return "envs " + ", ".join(map(str, ids))
