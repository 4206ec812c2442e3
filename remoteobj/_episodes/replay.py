"""Bringing envs to the middle of an episode, by sending them again all that they were sent."""

import math
from collections import defaultdict
from itertools import zip_longest

from remoteobj._episodes import rows
from remoteobj._episodes.access import BatchAccess, freeze_actions, plain_setting
from remoteobj._episodes.records import Recording
from remoteobj._episodes.state import PlainSetting, SavedEnv, SavedEpisode
from remoteobj._episodes.values import are_surely_equal, fingerprint
from remoteobj._wire.exceptions import add_note
from remoteobj._workers.wait import Operation


class Replay:
    def __init__(self, batch: BatchAccess, envs: dict[int, SavedEnv], has_games: bool) -> None:
        self._batch = batch
        self._envs = envs
        self._has_games = has_games
        self._episodes = {env: saved.episode for env, saved in envs.items() if saved.episode}
        self.recordings: dict[int, Recording] = {}
        self.differences: dict[int, str] = {}  # By env, how its episode has gone another way.
        self.error: Exception | None = None  # The last that a step raised.

    def run(self) -> Operation[None]:
        early, later = self._missing_settings()
        yield from self._send(early)
        if not self._episodes:
            return

        starts = {env: episode.start for env, episode in self._episodes.items()}
        yield from self._batch.begin(starts, self._has_games)
        for env, episode in self._episodes.items():
            self.recordings[env] = Recording(
                episode.start,
                self._batch.settings(env),
                self._batch.steps_taken(env),
                list(freeze_actions(episode.actions)),
            )

        longest = max(len(episode.actions) for episode in self._episodes.values())
        for place in range(longest + 1):
            yield from self._send(later[place])
            yield from self._step(place)
        for env, episode in self._episodes.items():
            if env not in self.differences and (difference := self._compare(env, episode)):
                self.differences[env] = difference

    def _missing_settings(
        self,
    ) -> tuple[dict[int, list[PlainSetting]], dict[int, dict[int, list[PlainSetting]]]]:
        """By env, the settings to send before the episodes; and by place and env, the later ones.

        A script that resumes has often sent its first settings again. A method may add to a value,
        so if the env's settings are the first of the saved ones, those are not sent twice.
        """
        early: dict[int, list[PlainSetting]] = defaultdict(list)
        later: dict[int, dict[int, list[PlainSetting]]] = defaultdict(lambda: defaultdict(list))
        for env, saved in self._envs.items():
            placed: list[tuple[int | None, PlainSetting]] = [(None, s) for s in saved.settings]
            if saved.episode:
                placed += saved.episode.later_settings
            present = self._already_present(env, [setting for _, setting in placed])
            for index, (place, setting) in enumerate(placed):
                if index not in present:
                    (early if place is None else later[place])[env].append(setting)
        return early, later

    def _already_present(self, env: int, saved: list[PlainSetting]) -> set[int]:
        """The indices of the `saved` settings that the env has. A `load` is always repeated."""
        indices = [index for index, setting in enumerate(saved) if setting["kind"] != "load"]
        own = [plain_setting(each) for each in self._batch.settings(env)]
        own = [setting for setting in own if setting["kind"] != "load"]
        indices = indices[: len(own)]
        if not are_surely_equal(own, [saved[index] for index in indices]):
            return set()
        return set(indices)

    def _send(self, settings: dict[int, list[PlainSetting]]) -> Operation[None]:
        """Each env's in order. Envs whose next setting is the same get it in one command."""
        for next_of_each in zip_longest(*settings.values()):
            groups: dict[int, tuple[PlainSetting, list[int]]] = {}
            for env, setting in zip(settings, next_of_each, strict=True):
                if setting is not None:
                    groups.setdefault(id(setting), (setting, []))[1].append(env)
            for setting, ids in groups.values():
                try:
                    yield from self._batch.send_setting(ids, setting)
                except Exception as error:
                    add_note(error, f"Raised while repeating the saved setting {setting['path']}.")
                    raise

    def _step(self, place: int) -> Operation[None]:
        ids = [
            env
            for env, episode in self._episodes.items()
            if place < len(episode.actions) and env not in self.differences
        ]
        if not ids:
            return
        versions = self._batch.versions(ids)
        try:
            step = yield from self._batch.step(ids, [self._episodes[e].actions[place] for e in ids])
            if not step.dones.any():
                return
        except Exception as error:  # An env that has gone another way may refuse the action.
            self.error = error
            yield from self._batch.catch_up(ids)
        for env, version in zip(ids, versions, strict=True):
            if self._batch.have_versions([env], [version]):
                self.differences[env] = f"its step {place + 1} raised {self.error!r:.200}"
            elif rows.is_done(self._batch.latest(env), env):
                self.differences[env] = f"it ended at step {place + 1}"

    def _compare(self, env: int, episode: SavedEpisode) -> str | None:
        latest = self._batch.latest(env)
        steps = len(episode.actions)
        if fingerprint(rows.observation(latest, env)) != episode.observation_digest:
            return f"its observation after {steps} steps is another"
        total = rows.total_reward(latest, env)
        are_both_nan = math.isnan(total) and math.isnan(episode.total_reward)
        if total != episode.total_reward and not are_both_nan:
            return f"its total reward after {steps} steps is {total}, not {episode.total_reward}"
        return None
