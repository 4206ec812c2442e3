"""A serial loop for a library that has none."""

from typing import Any


class SerialEnvs:
    """The work of torch-ac's `ParallelEnv` in one process, for it has no serial class."""

    def __init__(self, envs: list[Any]) -> None:
        self._envs = envs

    def reset(self) -> list[Any]:
        return [env.reset()[0] for env in self._envs]

    def step(self, actions: Any) -> Any:
        rows = [list(env.step(action)) for env, action in zip(self._envs, actions, strict=True)]
        for env, row in zip(self._envs, rows, strict=True):
            if row[2] or row[3]:
                row[0], _ = env.reset()
        return zip(*rows, strict=True)

    def close(self) -> None:
        for env in self._envs:
            env.close()
