"""The work from one `Progress` to the next: a `reset`, a `step` or a `load_state_dict`.

Ctrl-C or an env's error may stop that work anywhere, when some envs have stepped and others have
not, or when a game is half loaded. Two rules keep every game from being lost or played twice.

1. A `Progress` is replaced only when the work is complete. Until then `running`, `ended` and
   `state_dict` tell of the former one.
2. A `Transition` that was stopped is kept, and the next call finishes it. It records each finished
   piece of work in one assignment, and whatever it has not recorded can be done again. The
   exception is an env's step, so it asks the batch which envs have had a new result.
"""

import logging
from collections import Counter
from typing import Any, NamedTuple

from remoteobj._batch.arguments import name_envs
from remoteobj._batch.results import Step
from remoteobj._episodes import rows
from remoteobj._episodes.access import BatchAccess, Version, freeze_actions
from remoteobj._episodes.plan import Plan, Start
from remoteobj._episodes.records import Episode, Progress, Recording, crashed_at_start
from remoteobj._episodes.replay import Replay
from remoteobj._episodes.rows import Rows
from remoteobj._episodes.state import SavedEnv, SavedRun, saved_episode
from remoteobj._errors import CallTimeout, WorkerDied
from remoteobj._wire.exceptions import add_note, came_by_signal
from remoteobj._workers.wait import Operation

log = logging.getLogger("remoteobj")


class _Begun(NamedTuple):
    """An episode that has had its reset."""

    recording: Recording
    first: Rows
    # If either of these changes before the transition is complete, the episode begins again.
    version: Version
    restarts: int  # Those of its worker.


class Transition:
    def __init__(self, batch: BatchAccess, plan: Plan, before: Progress) -> None:
        self._batch = batch
        self._plan = plan
        self._before = before
        self.is_reset = False  # If it is stopped, only another `reset` can finish it.

        # The episodes that were running. All these dicts are by env.
        self._recordings = before.recordings
        self._results: dict[int, Rows] = {}  # For each that has taken this step, rows with its own.
        self._has_tried_step = False
        self._may_be_mid_step = False  # Ctrl-C may have stopped an env in this process.
        self._to_replay: set[int] = set()
        self._versions_after_replay: dict[int, Version] = {}
        self._replay: Replay | None = None

        # The episodes that begin.
        self._starts: dict[int, Start] = {}
        self._begun: dict[int, _Begun] = {}
        self._crashed: dict[int, Episode] = {}  # By number.

    def recordings_of(self, env: int) -> list[Recording]:
        """Those that may become the env's, and so must hear of its settings."""
        found = [self._recordings.get(env)]
        if self._replay:
            found.append(self._replay.recordings.get(env))
        if env in self._begun:
            found.append(self._begun[env].recording)
        return [recording for recording in found if recording]

    def step(self, actions: Any) -> Operation[tuple[Step, Progress]]:
        batch = self._batch
        before = self._before
        ids = before.results.ids
        is_usual = (
            not self._has_tried_step
            and len(self._recordings) == len(ids)
            and batch.have_versions(ids, before.versions)
            and not batch.needs_reset(ids)
        )
        if is_usual:
            step = yield from self._take_step(ids, actions)
            results = batch.rows_of(step)
            if rows.are_ordinary(results):
                versions = batch.versions(ids)
                return step, Progress(results, self._recordings, versions, before.next_number, [])
            self._results = dict.fromkeys(ids, results)
        else:
            yield from self._step_the_rest(actions)
        progress = yield from self._finish(ids)
        return batch.make_step(progress.results), progress

    def reset(self) -> Operation[Progress]:
        """Running episodes begin again, but not those that an unfinished step has ended."""
        self.is_reset = True
        if self._has_tried_step:
            yield from self._batch.catch_up(list(self._recordings))
            self._find_results(is_strict=False)
        for env, recording in self._recordings.items():
            if not self._has_ended(env):
                self._starts.setdefault(env, recording.start)
        return (yield from self._finish(self._batch.ids))

    def resume(self, saved: SavedRun, is_strict: bool) -> Operation[Progress]:
        """For a transition from no running episode."""
        batch = self._batch
        replay = self._replay = Replay(batch, saved.envs, self._plan.has_games)
        yield from replay.run()
        if replay.differences and is_strict:
            raise _difference_error(replay) from replay.error

        results = {}
        for env, own in saved.envs.items():
            ending = rows.of_ending(own.ending, env) if own.ending else None
            if env in replay.differences:
                self._begin_again(env, replay)
            elif own.episode and ending:
                results[env] = rows.followed_by(ending, batch.latest(env))
            elif own.episode:
                results[env] = batch.latest(env)
            elif ending:
                results[env] = ending
        going_on = {e: each for e, each in replay.recordings.items() if e not in replay.differences}

        # An env is free here only if the run had not begun, or now has more episodes.
        yield from self._begin_episodes([env for env in batch.ids if env not in going_on])
        for env, begun in self._begun.items():
            results[env] = begun.first
        return self._progress(results, going_on, [])

    # Stepping.

    def _take_step(self, ids: list[int], actions: Any) -> Operation[Step]:
        copies = freeze_actions(actions)
        self._has_tried_step = True
        for env, action in zip(ids, copies, strict=True):
            self._recordings[env].actions.append(action)
        self._may_be_mid_step = True
        try:
            step = yield from self._batch.step(ids, actions)
        except Exception as error:
            self._may_be_mid_step = came_by_signal(error)
            raise
        self._may_be_mid_step = False
        return step

    def _step_the_rest(self, actions: Any) -> Operation[None]:
        """Step the running envs that have not taken this step yet."""
        if self._has_tried_step:
            yield from self._batch.catch_up(list(self._recordings))
        self._find_results(is_strict=True)
        if self._to_replay:
            yield from self._replay_lost_episodes()

        ids = self._unstepped()
        if not ids:
            return
        for env in ids:  # Drop any action that the env did not take.
            del self._recordings[env].actions[rows.length(self._before.results, env) :]
        places = [self._before.results.index_of(env) for env in ids]
        step = yield from self._take_step(ids, [actions[place] for place in places])
        self._results |= dict.fromkeys(ids, self._batch.rows_of(step))

    def _unstepped(self) -> list[int]:
        return [e for e in self._recordings if e not in self._results and e not in self._starts]

    def _find_results(self, is_strict: bool) -> None:
        """Find the envs that a stopped step has reached, and those that have lost their place."""
        batch = self._batch
        versions = dict(zip(self._before.recordings, self._before.versions, strict=True))
        versions |= self._versions_after_replay
        for env in self._unstepped():
            if env in self._to_replay:
                continue
            if batch.have_versions([env], [versions[env]]):
                may_be_mid_step = self._may_be_mid_step and batch.runs_in_caller(env)
                if may_be_mid_step or batch.needs_reset([env]):
                    self._to_replay.add(env)
                continue
            latest = batch.latest(env)
            if self._has_tried_step and rows.is_one_step_on(versions[env], latest, env):
                self._results[env] = latest
            elif is_strict:
                raise _moved_error(env)
        for env, result in self._results.items():
            if not is_strict or self._has_ended(env) or env in self._starts:
                continue
            if not rows.are_same_result(result, batch.latest(env), env):
                raise _moved_error(env)
        self._may_be_mid_step = False

    def _replay_lost_episodes(self) -> Operation[None]:
        """The envs still have their settings, so only the games and actions are sent."""
        envs = {
            env: SavedEnv([], saved_episode(recording, self._before.results, env), None)
            for env, recording in self._recordings.items()
            if env in self._to_replay
        }
        replay = self._replay = Replay(self._batch, envs, self._plan.has_games)
        yield from replay.run()
        for env in replay.differences:
            self._begin_again(env, replay)
        self._recordings = self._recordings | replay.recordings
        self._versions_after_replay |= zip(envs, self._batch.versions(envs), strict=True)
        self._to_replay = set()

    def _begin_again(self, env: int, replay: Replay) -> None:
        start = self._starts[env] = replay.recordings[env].start
        log.warning(
            "episode %d begins again, because env %d did not repeat it: %s",
            *(start.number, env, replay.differences[env]),
        )

    def _has_ended(self, env: int) -> bool:
        return env in self._results and rows.is_done(self._results[env], env)

    # Beginning episodes.

    def _begin_episodes(self, free: list[int]) -> Operation[None]:
        """Give each of the `free` envs an episode while there are any, and begin all of those."""
        batch = self._batch
        suspects: set[int] = set()  # Envs of a worker in which one of several games crashed.
        earlier_crashes = len(self._crashed)
        while True:
            self._assign(free)
            waiting = [env for env in self._starts if not self._has_begun(env)]
            if not waiting:
                return
            # Suspects begin one at a time, to show whose game it is.
            ids = [env for env in waiting if env in suspects][:1] or waiting
            restarts = {env: batch.restarts(env) for env in ids}
            try:
                yield from self._begin(ids)
            except (WorkerDied, CallTimeout) as error:
                if batch.max_restarts:
                    yield from batch.catch_up(ids)
                lost = [env for env in ids if batch.restarts(env) != restarts[env]]
                if not lost:
                    raise
                suspects.update(self._record_crashes(lost))
                crashed = list(self._crashed.values())[earlier_crashes:]
                crashes_by_env = Counter(episode.env for episode in crashed)
                if max(crashes_by_env.values(), default=0) > batch.max_restarts:
                    add_note(error, f"Gave up after max_restarts={batch.max_restarts}.")
                    raise

    def _record_crashes(self, lost: list[int]) -> list[int]:
        """Blame each game that began alone in its lost worker, and return the other envs."""
        games_by_worker = Counter(map(self._batch.worker_of, lost))
        others = []
        for env in lost:
            if games_by_worker[self._batch.worker_of(env)] > 1:
                others.append(env)
            else:
                start = self._starts[env]
                self._crashed[start.number] = crashed_at_start(start, env)
        return others

    def _assign(self, free: list[int]) -> None:
        number = self._next_number()
        for env in sorted(free):
            start = self._starts.get(env)
            if start and start.number not in self._crashed:
                continue
            if self._plan.has(number):
                self._starts[env] = self._plan.start(number)
                number += 1
            elif start:
                del self._starts[env]
                self._begun.pop(env, None)

    def _next_number(self) -> int:
        taken = [*self._crashed, *(start.number for start in self._starts.values())]
        return max(self._before.next_number, max(taken, default=-1) + 1)

    def _has_begun(self, env: int) -> bool:
        begun = self._begun.get(env)
        if begun is None or begun.recording.start is not self._starts[env]:
            return False
        return (
            self._batch.have_versions([env], [begun.version])
            and self._batch.restarts(env) == begun.restarts
            and not self._batch.needs_reset([env])
        )

    def _begin(self, ids: list[int]) -> Operation[None]:
        batch = self._batch
        starts = {env: self._starts[env] for env in ids}
        for env in ids:
            self._begun.pop(env, None)
        try:
            firsts = yield from batch.begin(starts, self._plan.has_games)
        except Exception as error:
            add_note(error, _beginning_note(starts, self._plan.has_games))
            raise
        for env, version in zip(ids, batch.versions(ids), strict=True):
            recording = Recording(starts[env], batch.settings(env), batch.steps_taken(env))
            self._begun[env] = _Begun(recording, firsts.only(env), version, batch.restarts(env))

    # The outcome.

    def _finish(self, ids: list[int]) -> Operation[Progress]:
        """Begin episodes in those of `ids` that have none, and combine all the results."""
        ended = {
            env: self._recordings[env].ended(self._results[env], env)
            for env in sorted(self._results)
            if self._has_ended(env)
        }
        unfinished = {e: each for e, each in self._recordings.items() if e not in ended}
        going_on = {
            env: recording
            for env, recording in unfinished.items()
            if env not in self._starts and recording.start.number not in self._crashed
        }
        yield from self._begin_episodes([env for env in ids if env not in going_on])

        results = self._results.copy()
        for env in self._before.results.ids:
            if env in going_on or env in ended or env in self._begun:
                continue
            last = self._before.results.only(env)
            if env in unfinished:  # It was to begin again, and crashed.
                results[env] = rows.crashed_after(last)
            else:
                results[env] = rows.replayed(last, self._batch.replays_rewards)
        for env, begun in self._begun.items():
            if env in ended and not self.is_reset:
                results[env] = rows.followed_by(results[env].only(env), begun.first)
            else:
                results[env] = begun.first
        return self._progress(results, going_on, list(ended.values()))

    def _progress(
        self, results: dict[int, Rows], going_on: dict[int, Recording], ended: list[Episode]
    ) -> Progress:
        ids = [env for env in self._batch.ids if env in results]
        running = going_on | {env: begun.recording for env, begun in self._begun.items()}
        recordings = {env: running[env] for env in ids if env in running}
        return Progress(
            results=rows.gather(ids, results),
            recordings=recordings,
            versions=self._batch.versions(recordings),
            next_number=self._next_number(),
            ended=ended + [self._crashed[number] for number in sorted(self._crashed)],
        )


def _beginning_note(starts: dict[int, Start], has_games: bool) -> str:
    parts = []
    for env, start in starts.items():
        game = f" (the game {start.game!r:.200})" if has_games else ""
        parts.append(f"episode {start.number}{game} in env {env}")
    note = f"Raised while beginning {', '.join(parts)}. The next call tries the same again."
    if not has_games:
        return f"{note} If the env needs a game, pass games= to Episodes."
    return (
        f"{note} To get past a game that cannot be loaded, make a new Episodes with other games, "
        "and call new.load_state_dict(old.state_dict() | {'upcoming': []})."
    )


def _moved_error(env: int) -> RuntimeError:
    return RuntimeError(
        f"env {env} was stepped, reset or restored by something other than this Episodes. Give "
        "each Episodes envs of its own. To go on from here, call "
        "episodes.load_state_dict(episodes.state_dict()), which replays the running episodes, or "
        "episodes.reset(), which begins them again"
    )


def _difference_error(replay: Replay) -> RuntimeError:
    ids = sorted(replay.differences)
    number = replay.recordings[ids[0]].start.number
    return RuntimeError(
        f"{name_envs(ids)} did not repeat the saved run. In episode {number} of env {ids[0]}, "
        f"{replay.differences[ids[0]]}. An episode must follow from its game, options, seed, "
        "actions and settings alone: send settings by broadcast() or set(), not by call(), and "
        "resume in a new batch. Or pass strict=False, which begins such episodes again"
    )
