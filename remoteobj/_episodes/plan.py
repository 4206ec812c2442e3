"""Which game, options and seed each episode gets. The user's arguments are checked here."""

import hashlib
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from remoteobj._batch.arguments import is_integer
from remoteobj._episodes.values import copy_of, fingerprint

_PRIME = 2**31 - 1  # Also the largest seed, because some envs hand their seed to C as an int.
_ARGUMENT_OF = {"game": "games", "options": "options", "seed": "seed"}  # By the field of `Start`.

Source = Sequence[Any] | Callable[[int], Any]  # It has an item for each episode's number.


class Start(NamedTuple):
    """All that is needed to begin an episode."""

    number: int
    game: Any
    options: Any
    seed: int


class Plan:
    def __init__(self, games: Any, options: Any, seed: Any, count: Any) -> None:
        self.has_games = games is not None
        self._sources: dict[str, Source] = {}
        if games is not None:
            self._sources["game"] = _source("games", games)
        if options is not None:
            self._sources["options"] = _source("options", options)

        if isinstance(seed, np.ndarray) and seed.ndim == 0:
            seed = seed.item()
        self.root_seed: int | None = None  # Unless the seeds come from a sequence or a function.
        if seed is None:
            self.root_seed = secrets.randbits(63)
        elif is_integer(seed):
            self.root_seed = _checked_seed(seed, "seed")
        else:
            self._sources["seed"] = _source("seed", seed)

        # The arguments that have an item for each episode.
        self.per_episode = [_ARGUMENT_OF[name] for name in self._sources]
        sequences = {name: each for name, each in self._sources.items() if not callable(each)}
        self.count = _count(count, sequences)
        for name, items in sequences.items():
            # A range may be huge, and its ends speak for all its items.
            numbers = [0, len(items) - 1] if isinstance(items, range) else range(len(items))
            for number in numbers:
                _checked_item(name, number, items[number])

        # What the user's functions have returned, by number and name, until that episode is under
        # way. A function may draw from a queue, so it is asked only once for each episode.
        self.answers: dict[int, dict[str, Any]] = {}

    def has(self, number: int) -> bool:
        return self.count is None or number < self.count

    def start(self, number: int) -> Start:
        items = {name: self._item(name, number) for name in self._sources}
        if "seed" not in items:
            assert self.root_seed is not None
            items["seed"] = _episode_seed(self.root_seed, number)
        return Start(number, items.get("game"), items.get("options"), items["seed"])

    def forget_before(self, number: int) -> None:
        self.answers = {key: each for key, each in self.answers.items() if key >= number}

    def check_continues(
        self, per_episode: list[str], next_number: int, starts: list[Start]
    ) -> None:
        """Refuse a saved run whose games this plan would skip or repeat."""
        for argument in _ARGUMENT_OF.values():
            if (argument in per_episode) != (argument in self.per_episode):
                raise ValueError(
                    f"the state was saved {'with' if argument in per_episode else 'without'} a "
                    f"sequence or function as {argument}=: make Episodes with the same arguments "
                    "as in the saved run"
                )
        if self.count is not None and self.count < next_number:
            raise ValueError(
                f"the saved run has begun {next_number} episodes, but here there are only "
                f"{self.count}: make Episodes with the same arguments as in the saved run"
            )
        for name, source in self._sources.items():
            if callable(source):
                continue
            for start in starts:
                saved = getattr(start, name)
                given = _checked_item(name, start.number, source[start.number])
                if fingerprint(saved) != fingerprint(given):
                    raise ValueError(
                        f"episode {start.number} was saved with the {name} {saved!r:.200}, but "
                        f"now has {given!r:.200}: pass the same sequence, in the same order"
                    )

    def _item(self, name: str, number: int) -> Any:
        source = self._sources[name]
        if not callable(source):
            return _checked_item(name, number, source[number])
        answers = self.answers.setdefault(number, {})
        if name not in answers:
            answers[name] = source(number)  # Kept at once, so that Ctrl-C cannot lose it.
        try:
            answers[name] = _checked_item(name, number, answers[name])
        except (TypeError, ValueError):
            del answers[name]
            raise
        return answers[name]


def _source(argument: str, given: Any) -> Source:
    if callable(given):
        return given  # type: ignore[no-any-return]
    if isinstance(given, range):
        return given
    kind = type(given)
    is_one_item = isinstance(given, str | bytes | os.PathLike | Mapping)
    if not is_one_item and hasattr(kind, "__len__") and hasattr(kind, "__getitem__"):
        return list(given)

    problem = (
        f"{argument} must be {'an integer, ' if argument == 'seed' else ''}a sequence with an item "
        f"for each episode, or a function of the episode's number, not {given!r:.80}"
    )
    if isinstance(given, Mapping) and argument == "games":
        problem += ". Put the games in one list, or pass a function that picks one"
    elif is_one_item and argument != "seed":
        problem += f". To give every episode the same, pass {argument}=lambda number: ..."
    elif hasattr(kind, "__iter__") and not is_one_item:
        problem += ". Put its items in a list, in an order that is the same in every run"
    raise TypeError(problem)


def _count(count: Any, sequences: dict[str, Sequence[Any]]) -> int | None:
    if count is not None and not is_integer(count):
        raise TypeError(f"count must be an integer or None, not {count!r}")
    if count is not None and count < 1:
        raise ValueError(f"count must be 1 or more, not {count}")
    if not sequences:
        return None if count is None else int(count)

    lengths = {_ARGUMENT_OF[name]: len(each) for name, each in sequences.items()}
    found = ", ".join(f"{argument} has {length}" for argument, length in lengths.items())
    length, *others = set(lengths.values())
    if others:
        raise ValueError(f"the sequences must have one item for each episode, but {found}")
    if not length:
        raise ValueError(f"there is no episode to play: {found} items")
    if count is not None and count > length:
        raise ValueError(
            f"count is {count}, but {found} items. To go round a sequence again, pass a function "
            "such as lambda number: games[number % len(games)]"
        )
    return length if count is None else int(count)


def _checked_item(name: str, number: int, item: Any) -> Any:
    """The item as it is recorded, which later changes to the original do not reach."""
    if name == "seed":
        return _checked_seed(item, f"the seed of episode {number}")
    if name == "options":
        if item is not None and not isinstance(item, Mapping):
            raise TypeError(
                f"the options of episode {number} must be a dict or None, not {item!r:.80}"
            )
        if item and "reset_mask" in item:
            raise ValueError(
                f"the options of episode {number} have a reset_mask, but Episodes itself decides "
                "which envs to reset"
            )
    try:
        hash(item)
    except TypeError:
        return copy_of(item)
    return item  # Not a copy, so that `episode.game` finds it in the user's dicts.


def _checked_seed(seed: Any, what: str) -> int:
    if not is_integer(seed):
        raise TypeError(f"{what} must be an integer, not {seed!r:.80}")
    if seed < 0:
        raise ValueError(f"{what} must not be negative, but is {seed}")
    return int(seed)


def _episode_seed(root: int, number: int) -> int:
    """A seed in 1..2**31-1. Saved runs go on with this function, so it must never change.

    Random draws would repeat a seed within about 50,000 episodes. This is a permutation instead:
    modulo the prime, both adding a key and raising to the fifth power are one-to-one.
    """
    keys = hashlib.sha256(str(root).encode()).digest()
    value = number
    for place in 0, 8, 16:
        value = pow(value + int.from_bytes(keys[place : place + 8], "big"), 5, _PRIME)
    return value + 1
