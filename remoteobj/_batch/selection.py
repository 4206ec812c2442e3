"""Which envs a command is for, and which shard gets which of them.

`select_ids` reads the key in `batch[key]`. A `Selection` then groups those envs by shard once, so
that each command can split its arguments quickly. Numbers are always ids in the whole batch, even
when they index a view.
"""

from collections.abc import Iterable, Sequence, Set
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from remoteobj._batch.arguments import is_integer, name_envs, one_per_env
from remoteobj._batch.shard_proxy import ShardProxy


class Share(NamedTuple):
    """The envs of a selection that are in one shard."""

    shard: ShardProxy
    ids: list[int]
    places: slice | list[int]  # Where those envs stand in the selection's `ids`.


class Selection:
    """Some envs in a given order, grouped by shard.

    `shards` and `shares` are in the order in which to send a command. That is backwards, because a
    wait begins with the first shard, and the command that is sent last tends to end last. The
    caller's own shard runs a command as soon as it is sent, so it comes after all the others.
    """

    def __init__(self, ids: Sequence[int], shard_of: Sequence[ShardProxy]) -> None:
        self.ids = list(ids)
        self.members = frozenset(ids)

        places_by_shard: dict[ShardProxy, list[int]] = {}
        for place, env in enumerate(ids):
            places_by_shard.setdefault(shard_of[env], []).append(place)
        self.shards = list(reversed(places_by_shard))
        self.shards.sort(key=lambda shard: not shard.worker.is_remote)

        self.shares: list[Share] = []
        for shard in self.shards:
            places = places_by_shard[shard]
            shard_ids = [ids[place] for place in places]
            self.shares.append(Share(shard, shard_ids, _slice_if_consecutive(places)))

    def split(self, items: Any) -> list[Any]:
        """From a list or an array with an item for each env, return the items of each share."""
        items_by_share = []
        for _, _, places in self.shares:
            if type(places) is list and type(items) is list:
                items_by_share.append([items[place] for place in places])
            else:
                items_by_share.append(items[places])
        return items_by_share


def _slice_if_consecutive(places: list[int]) -> slice | list[int]:
    if places[-1] - places[0] == len(places) - 1:
        return slice(places[0], places[-1] + 1)
    return places


def select_ids(key: Any, among: Selection, total: int) -> list[int]:
    """The envs that `key` picks `among` some envs of a batch that has `total`.

    `key` is an id, several ids, a slice of ids, or a mask with a flag for each env of `among`.
    """
    if isinstance(key, slice):
        return _select_slice(key, among, total)
    if type(key) is tuple and len(key) == 1:  # This is what `np.where` returns.
        key = key[0]
    if hasattr(type(key), "__array__"):
        key = np.asarray(key).tolist()

    # Hot path: `send` mostly gets distinct, valid ids, which sets can check without a loop.
    is_list_of_ints = type(key) is list and set(map(type, key)) == {int}
    if is_list_of_ints and len(among.members & set(key)) == len(key):
        return key  # type: ignore[no-any-return]

    items = list(islice(key, total + 1)) if isinstance(key, Iterable) else [key]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        # `items` may have been cut short, so an error gives the length of `key` if it can.
        mask = key if isinstance(key, list) else items
        flags = one_per_env(mask, len(among.ids), "flags in the mask")
        return [env for env, is_wanted in zip(among.ids, flags, strict=True) if is_wanted]

    chosen = [check_env_id(item, among.members, total) for item in items]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"an env id is repeated in {chosen}")
    return chosen


def _select_slice(key: slice, among: Selection, total: int) -> list[int]:
    if key in (slice(None), slice(None, None, -1)):  # Without bounds, it means all of a view.
        return sorted(among.ids)[key]
    wanted = range(total)[key]
    for env in wanted:
        if env not in among.members:
            raise IndexError(
                f"the slice has env {env}, which is not in the view of {name_envs(among.ids)}. Its "
                "bounds are ids in the whole batch, not positions in the view."
            )
    return list(wanted)


def check_env_id(item: Any, members: Set[int], total: int) -> int:
    """Return `item` as one of `members`. A negative id counts from the end of the whole batch."""
    if not is_integer(item):
        raise TypeError(f"an env id is an integer, not {item!r}")
    env = int(item)
    if env < 0:
        env += total
    if env in members:
        return env
    if len(members) == total:
        raise IndexError(f"there is no env {item} in a batch of {total}")
    raise IndexError(f"there is no env {item} in the view of envs {sorted(members)}")
