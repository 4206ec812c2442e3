"""Which of an env's steps are timed: reading the clock would cost a cheap one 2%."""

from remoteobj._step.messages import Timing

_CHEAP_SECONDS, _FIRST_STEPS = 100e-6, 100
_PERIOD = 61  # A prime, so that it keeps in step with nothing that the env does.


class StepTimer:
    """All are timed, until the envs have shown that they are cheap. Then each stands for several.

    Envs that step together use the timer of the first.
    """

    def __init__(self) -> None:
        self.steps_to_skip = 0
        self.weight = 1  # How many steps the next timed one stands for.
        self._seconds, self._steps = 0.0, 0

    def note(self, timings: dict[int, Timing]) -> None:
        for seconds, steps in timings.values():
            self._seconds, self._steps = self._seconds + seconds, self._steps + steps
        is_known = self._steps >= _FIRST_STEPS * max(1, len(timings))
        self.weight = _PERIOD if is_known and self._seconds < _CHEAP_SECONDS * self._steps else 1
        self.steps_to_skip = self.weight - 1
