"""Tells a game that TextWorld's `Limit` has cut short from one that has come to its own end.

`Limit` merges the two into one `done`. So on the last step that it allows, this records the
`done` of the env that it wraps, because a game can be won on that very step.
"""

from __future__ import annotations

from typing import Any

from remoteobj._host.paths import layers


class StepLimits:
    """The `Limit` wrappers of one env."""

    def __init__(self, env: Any) -> None:
        self._limits = _find_limits(env)[::-1]  # Innermost first.
        self._game_is_done: bool | None = None  # Known only after a step that was watched.

    def step(self, env: Any, command: Any) -> Any:
        """Step `env`, and watch the game itself if a limit is about to end the episode."""
        self._game_is_done = None
        for limit in self._limits:
            if limit.nb_steps + 1 >= limit.max_episode_steps:
                return self._watch_step(env, command, limit._wrapped_env)
        return env.step(command)

    def have_cut_episode(self) -> bool:
        """Whether the episode that has just ended would have gone on without a limit."""
        game_is_done = self._game_is_done
        self._game_is_done = None
        for limit in self._limits:
            if limit.nb_steps >= limit.max_episode_steps:
                if game_is_done is None:  # The step came by `call`, so ask the game's state.
                    state = getattr(limit, "state", None)
                    game_is_done = getattr(state, "done", False)
                return not game_is_done
        return False

    def _watch_step(self, env: Any, command: Any, game: Any) -> Any:
        """Step `env`, with a spy in place of the `step` of the `game` that it wraps."""
        attributes = vars(game)
        has_own_step = "step" in attributes
        step = game.step

        def watched_step(command: Any) -> Any:
            result = step(command)
            self._game_is_done = bool(result[2])
            return result

        try:
            attributes["step"] = watched_step
            return env.step(command)
        finally:
            attributes.pop("step", None)
            if has_own_step:
                attributes["step"] = step


def _find_limits(env: Any) -> list[Any]:
    """The `Limit` wrappers in `env`, outermost first. TextWorld is not imported for this."""
    limits = []
    for layer in layers(env):
        classes = {(cls.__module__, cls.__name__) for cls in type(layer).__mro__}
        if ("textworld.envs.wrappers.limit", "Limit") in classes:
            limits.append(layer)
        elif ("textworld.gym.envs.textworld", "TextworldGymEnv") in classes:
            limits += _find_limits(layer.batch_env.envs[0])  # It is a batch of one game.
    return limits
