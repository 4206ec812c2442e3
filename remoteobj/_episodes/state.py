"""The stored format of `Episodes.state_dict`, which docs/episodes.md describes.

A state is made of dicts, lists, strings and numbers, and the user's own values. It names no class
of ours, so that every later release can open it. To change it, raise `FORMAT`, keep reading the
older formats, and add a sample to tests/episodes/samples.

A state knows an env by its place in the batch or view, and the classes here by its id.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from remoteobj._episodes import rows
from remoteobj._episodes.access import BatchAccess, Setting, plain_setting
from remoteobj._episodes.plan import Plan, Start
from remoteobj._episodes.records import Episode, Progress, Recording
from remoteobj._episodes.rows import Ending, Rows
from remoteobj._episodes.values import copy_of, fingerprint
from remoteobj._step.frozen import thaw

FORMAT = 1

PlainSetting = dict[str, Any]


class SavedEpisode(NamedTuple):
    """How to replay a running episode, and what must come of that."""

    start: Start
    actions: list[Any]
    later_settings: list[tuple[int, PlainSetting]]  # Each after so many of the actions.
    observation_digest: str
    total_reward: float


class SavedEnv(NamedTuple):
    settings: list[PlainSetting]  # Those that come before the episode.
    episode: SavedEpisode | None
    ending: Ending | None  # If its row in the latest step showed one.


class SavedRun(NamedTuple):
    per_episode: list[str]  # For these three, see `Plan`.
    root_seed: int | None
    answers: dict[int, dict[str, Any]]
    next_number: int
    envs: dict[int, SavedEnv]
    unreported: list[Episode]  # They have ended, and `play` has yet to yield them.


def saved_episode(recording: Recording, results: Rows, env: int) -> SavedEpisode:
    """The episode up to `results`, without its settings."""
    return SavedEpisode(
        start=recording.start,
        actions=thaw(recording.actions[: rows.length(results, env)]),
        later_settings=[],
        observation_digest=fingerprint(rows.observation(results, env)),
        total_reward=rows.total_reward(results, env),
    )


def write(
    batch: BatchAccess, plan: Plan, progress: Progress, unreported: list[Episode]
) -> dict[str, Any]:
    settings = _SharedSettings()
    upcoming = [
        {"number": number, **copy_of(answers)}
        for number, answers in plan.answers.items()
        if number >= progress.next_number
    ]
    return {
        "format": FORMAT,
        "per_episode": plan.per_episode.copy(),
        "seed": plan.root_seed,
        "next_number": progress.next_number,
        "upcoming": upcoming,
        "envs": [_write_env(batch, plan, progress, env, settings) for env in batch.ids],
        "unreported": [
            copy_of(vars(episode)) | {"env": batch.ids.index(episode.env)} for episode in unreported
        ],
    }


class _SharedSettings:
    """Gives all the envs of a broadcast the same dict, which is pickled once and sent once."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Setting, PlainSetting]] = {}

    def plain(self, setting: Setting) -> PlainSetting:
        if id(setting) not in self._by_id:
            self._by_id[id(setting)] = setting, plain_setting(setting)
        return self._by_id[id(setting)][1]


def _write_env(
    batch: BatchAccess, plan: Plan, progress: Progress, env: int, shared: _SharedSettings
) -> dict[str, Any]:
    ending = None
    if env in progress.results.ids and (shown := rows.ending_in(progress.results, env)):
        ending = shown._asdict()

    recording = progress.recordings.get(env)
    if recording is None:
        settings = [shared.plain(each) for each in batch.settings(env)]
        return {"settings": settings, "episode": None, "ending": ending}

    settings = [shared.plain(each) for each in recording.settings]
    if plan.has_games and settings and settings[-1]["kind"] == "load":
        settings.pop()  # No setting needs it, and the episode loads its game anyway.
    saved = saved_episode(recording, progress.results, env)
    episode = {
        "number": saved.start.number,
        "game": copy_of(saved.start.game),
        "options": copy_of(saved.start.options),
        "seed": saved.start.seed,
        "actions": saved.actions,
        # A setting may have followed a step that is unfinished, and so is not saved.
        "settings": [
            [min(place, len(saved.actions)), shared.plain(setting)]
            for place, setting in recording.later_settings
        ],
        "observation_digest": saved.observation_digest,
        "total_reward": saved.total_reward,
    }
    return {"settings": settings, "episode": episode, "ending": ending}


def read(state: Any, ids: list[int]) -> SavedRun:
    """Check `state`, and give its envs the `ids`."""
    if not isinstance(state, Mapping):
        raise TypeError(f"expected the dict that state_dict() returned, not {state!r:.80}")
    if type(state.get("format")) is not int or state["format"] < 1:
        raise ValueError(
            "expected the dict that Episodes.state_dict() returned, but this one has no format "
            f"number. Its keys are {list(state)!r:.200}"
        )
    if state["format"] > FORMAT:
        raise ValueError(
            f"the state has format {state['format']}, and this release of remoteobj reads formats "
            f"up to {FORMAT}: upgrade remoteobj"
        )
    try:
        if len(state["envs"]) == len(ids):
            return _read_run(state, ids)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"the state is incomplete or damaged: {error!r}") from error
    raise ValueError(
        f"the state is of {len(state['envs'])} envs, and this batch has {len(ids)}: resume in a "
        "batch or a view of as many envs. The number of workers may differ"
    )


def _read_run(state: Mapping[str, Any], ids: list[int]) -> SavedRun:
    answers = {}
    for each in state["upcoming"]:
        own = copy_of(dict(each))
        answers[own.pop("number")] = own
    unreported = []
    for each in state["unreported"]:
        values = {field.name: copy_of(each[field.name]) for field in fields(Episode)}
        unreported.append(Episode(**values | {"env": ids[each["env"]]}))
    return SavedRun(
        per_episode=list(state["per_episode"]),
        root_seed=state["seed"],
        next_number=state["next_number"],
        answers=answers,
        envs=dict(zip(ids, map(_read_env, state["envs"]), strict=True)),
        unreported=unreported,
    )


def _read_env(saved: Mapping[str, Any]) -> SavedEnv:
    settings = [_read_setting(each) for each in saved["settings"]]
    ending = None if saved["ending"] is None else Ending(**saved["ending"])
    if saved["episode"] is None:
        return SavedEnv(settings, None, ending)
    own = saved["episode"]
    episode = SavedEpisode(
        start=Start(own["number"], copy_of(own["game"]), copy_of(own["options"]), own["seed"]),
        actions=list(own["actions"]),
        later_settings=[(place, _read_setting(each)) for place, each in own["settings"]],
        observation_digest=own["observation_digest"],
        total_reward=own["total_reward"],
    )
    return SavedEnv(settings, episode, ending)


def _read_setting(setting: PlainSetting) -> PlainSetting:
    needed = ["path", "value"] if setting["kind"] == "set" else ["path", "args", "kwargs"]
    for key in needed:
        if key not in setting:
            raise KeyError(key)
    return setting
