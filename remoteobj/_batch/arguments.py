"""Checks on what users pass, made before anything is sent."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from remoteobj._backends.base import Factory
from remoteobj._wire.system import usable_cores

AutoReset = bool | Literal["next_step", "same_step"]
OnCrash = Literal["raise", "restart"]
Workers = int | Literal["auto"] | None


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _listed(values: Any, what: str) -> list[Any]:
    scalar = isinstance(values, np.ndarray) and values.ndim == 0
    if (
        scalar
        or isinstance(values, str | bytes | Mapping | Set)
        or not isinstance(values, Iterable)
    ):
        raise TypeError(f"expected a list of {what}, one for each env, not {values!r:.80}")
    return list(values)


def one_per_env(values: Any, count: int, what: str) -> list[Any]:
    values = _listed(values, what)
    check_count(len(values), count, what)
    return list(values)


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
    return each


def check_factories(env_fns: Any) -> list[Factory]:
    factories = _listed(env_fns, "functions that build an env")
    if not factories:
        raise ValueError("a batch needs at least one env")
    for index, factory in enumerate(factories):
        # TextWorld's wrappers are callable, so that alone does not make one a factory.
        kind = type(factory)
        if not callable(factory) or (hasattr(kind, "step") and hasattr(kind, "reset")):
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


def restart_limit(on_crash: Any, max_restarts: Any) -> int:
    if on_crash not in ("raise", "restart"):
        raise ValueError(f'on_crash must be "raise" or "restart", not {on_crash!r}')
    if not is_integer(max_restarts) or max_restarts < 0:
        raise ValueError(f"max_restarts must be an integer of 0 or more, not {max_restarts!r}")
    return int(max_restarts) if on_crash == "restart" else 0


def spread(envs: int, workers: Any) -> list[range]:
    """The ids of each worker's envs."""
    if workers is None:
        workers = envs
    elif isinstance(workers, str) and workers == "auto":
        workers = usable_cores()
    elif not is_integer(workers) or workers < 1:
        raise ValueError(f'workers must be 1 or more, "auto" or None, not {workers!r}')
    workers = min(int(workers), envs)
    share, extra = divmod(envs, workers)
    starts = [index * share + min(index, extra) for index in range(workers + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]


def select(key: Any, ids: Sequence[int], total: int) -> tuple[int, ...]:
    """The envs that `key` picks from `ids`. Numbers are ids in the whole batch of `total`."""
    if isinstance(key, slice):
        chosen = [env for env in range(total)[key] if env in ids]
    else:
        if type(key) is tuple and len(key) == 1:  # As from `np.where`.
            (key,) = key
        if hasattr(type(key), "__array__"):
            key = np.asarray(key).tolist()
        items = list(key) if isinstance(key, Iterable) else [key]
        if items and all(isinstance(item, bool | np.bool_) for item in items):
            check_count(len(items), len(ids), "flags in the mask")
            chosen = [env for env, wanted in zip(ids, items, strict=True) if wanted]
        else:
            members = set(ids)
            chosen = [env_id(item, members, total) for item in items]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"an env id is repeated in {chosen}")
    return tuple(chosen)


def env_id(item: Any, ids: Sequence[int] | Set[int], total: int) -> int:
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
