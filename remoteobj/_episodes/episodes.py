"""`Episodes`: its public methods. The work of each is a `Transition`."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from remoteobj._batch.arguments import check_flag
from remoteobj._batch.interface import Batch
from remoteobj._batch.results import Reset, Step
from remoteobj._episodes import rows
from remoteobj._episodes import state as stored
from remoteobj._episodes.access import BatchAccess, Setting
from remoteobj._episodes.plan import Plan
from remoteobj._episodes.records import Episode as Episode
from remoteobj._episodes.records import Progress
from remoteobj._episodes.transition import Transition
from remoteobj._workers import aio
from remoteobj._workers.group import weakly
from remoteobj._workers.wait import Operation, drive

T = TypeVar("T")

_NOT_BEGUN = Progress(rows.join([]), recordings={}, versions=[], next_number=0, ended=[])


class Episodes:
    """Plays numbered episodes in a batch, each with its own game, options and seed.

    If a `reset` or `step` raises, also for Ctrl-C, call it again to finish it. No game is lost or
    played twice: an env that has already taken that step ignores its new action.

    Args:
        batch: A batch or a view, without `auto_reset`.
        games: A sequence with an item for each episode, or a function of the episode's number,
            which is called as it begins. A game goes to `load`, and a tuple is its arguments.
        options: A sequence or a function likewise, of dicts for `reset`.
        seed: An integer from which each episode's seed follows, by the episode's number alone; or
            a sequence or a function, of the seeds themselves. By default, a random integer.
        count: How many episodes to play. By default, as many as the sequences have, or no end.
            With fewer episodes than envs, only that many envs are used.
    """

    def __init__(
        self,
        batch: Batch,
        *,
        games: Any = None,
        options: Any = None,
        seed: Any = None,
        count: int | None = None,
    ) -> None:
        self._plan = Plan(games, options, seed, count)
        self._progress = _NOT_BEGUN
        self._transition: Transition | None = None  # One that is under way, or was stopped.
        self._resuming: Transition | None = None  # That of a `load_state_dict` under way.
        self._unreported: list[Episode] = []  # They have ended, and `play` has yet to yield them.
        self._is_busy = False
        self._listener = weakly(self._record_setting)  # The batch calls it only while we keep it.
        self._batch = BatchAccess(batch, self._listener)

    def reset(self) -> Reset:
        """Begin the first episodes. If some are running, those begin again from their start."""
        # In this and the next methods, nothing is called between the end of the work and the
        # return. So Ctrl-C cannot come there, and hide episodes that have ended.
        result, self._progress = drive(self._alone(self._reset()))
        self._transition = None
        return result

    def step(self, actions: Any) -> Step:
        """Step each env with its item of `actions`, as a batch with `"same_step"` does.

        An env whose episode ends begins the next. If none is left, its last result is replayed.
        """
        result, self._progress = drive(self._alone(self._step(actions)))
        self._transition = None
        return result

    async def areset(self) -> Reset:
        """`reset`, without blocking the event loop."""
        result, self._progress = await aio.drive(self._alone(self._reset()))
        self._transition = None
        return result

    async def astep(self, actions: Any) -> Step:
        """`step`, without blocking the event loop. If cancelled, the next step finishes it."""
        result, self._progress = await aio.drive(self._alone(self._step(actions)))
        self._transition = None
        return result

    def play(self, policy: Callable[[Any], Any]) -> Iterator[Episode]:
        """Step until all episodes have ended, and yield each as it ends.

        `policy` takes the latest `Reset` or `Step`, and returns the actions. If you leave the loop,
        or load a state, another `play` goes on with the episodes that were not yielded.
        """
        if not callable(policy):
            raise TypeError(f"policy must be a function that returns actions, not {policy!r:.80}")
        return self._play(policy)

    @property
    def done(self) -> bool:
        """Whether all the episodes have ended."""
        return self._progress is not _NOT_BEGUN and not self._progress.recordings

    @property
    def ended(self) -> list[Episode]:
        """The episodes that ended in the latest `reset` or `step`."""
        return self._progress.ended.copy()

    @property
    def running(self) -> list[Episode | None]:
        """For each row of the latest result, its env's episode so far, or `None`."""
        if self._progress is _NOT_BEGUN:
            return [None] * len(self._batch.ids[: self._plan.count])
        results = self._progress.results
        recordings = self._progress.recordings
        return [
            recordings[env].so_far(results, env) if env in recordings else None
            for env in results.ids
        ]

    def state_dict(self) -> dict[str, Any]:
        """What `load_state_dict` needs to go on from the latest step, as a dict to pickle.

        This sends no command, so it also works after an error, Ctrl-C or `close`.
        """
        return stored.write(self._batch, self._plan, self._progress, self._unreported)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> Step:
        """Replay the running episodes and the settings of `state`, and return its latest `Step`.

        The batch must have as many envs as the saved one, in any layout. If an env does not come
        to its saved observation, this raises a `RuntimeError`. With `strict` false, that episode
        begins again instead, and its row has `was_reset`.
        """
        strict = check_flag("strict", strict)
        saved = stored.read(state, self._batch.ids)
        starts = [env.episode.start for env in saved.envs.values() if env.episode]
        self._plan.check_continues(saved.per_episode, saved.next_number, starts)
        plan = copy.copy(self._plan)
        plan.answers = saved.answers
        plan.root_seed = saved.root_seed

        before = _NOT_BEGUN._replace(next_number=saved.next_number)
        try:
            self._resuming = Transition(self._batch, plan, before)
            progress = drive(self._alone(self._resuming.resume(saved, strict)))
            step = self._batch.make_step(progress.results)
            self._plan = plan
            self._progress = progress
            self._transition = None
            self._unreported = saved.unreported + progress.ended
        finally:
            self._resuming = None
        return step

    def _play(self, policy: Callable[[Any], Any]) -> Iterator[Episode]:
        result: Reset | Step | None = None
        shown = None  # The `Progress` of that result.
        while self._unreported or not self.done:
            if self._unreported:
                episode = self._unreported[0]
                del self._unreported[0]  # Unlike after `pop()`, Ctrl-C cannot come after this.
                yield episode
                continue
            if self._needs_reset():
                result = self.reset()
            else:
                if shown is not self._progress:
                    result = self._batch.make_step(self._progress.results)
                result = self.step(policy(result))
            shown = self._progress
            self._unreported += shown.ended

    def _needs_reset(self) -> bool:
        if self._transition and self._transition.is_reset:
            return True
        return self._progress is _NOT_BEGUN

    def _reset(self) -> Operation[tuple[Reset, Progress]]:
        if self.done:
            raise RuntimeError(
                "all the episodes have ended: make a new Episodes to play them again"
            )
        progress = yield from self._open_transition().reset()
        return self._batch.make_reset(progress.results), progress

    def _step(self, actions: Any) -> Operation[tuple[Step, Progress]]:
        if self._needs_reset():
            raise RuntimeError("call reset() or load_state_dict() of the Episodes before step()")
        actions = self._batch.split_actions(actions, len(self._progress.results.ids))
        return (yield from self._open_transition().step(actions))

    def _open_transition(self) -> Transition:
        if self._transition is None:
            if self._plan.answers:
                self._plan.forget_before(self._progress.next_number)
            self._transition = Transition(self._batch, self._plan, self._progress)
        return self._transition

    def _alone(self, operation: Operation[T]) -> Operation[T]:
        self._batch.check_open()
        if self._is_busy:
            raise RuntimeError(
                "this Episodes is in the middle of another call. To step envs independently, give "
                "each task or thread an Episodes of its own, on a view"
            )
        try:
            self._is_busy = True
            return (yield from operation)
        finally:
            self._is_busy = False

    def _record_setting(self, env: int, setting: Setting) -> None:
        recordings = []
        if env in self._progress.recordings:
            recordings.append(self._progress.recordings[env])
        for transition in self._transition, self._resuming:
            if transition:
                recordings += transition.recordings_of(env)
        for recording in recordings:
            recording.record_setting(setting, self._batch.steps_taken(env))
