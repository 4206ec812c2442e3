"""What `ProcessBackend` tells the launcher of each system about one group of workers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from remoteobj._backends.interpreter import Interpreter
from remoteobj._copying.templates import fill_and_build
from remoteobj._workers.backend import Factory


class LaunchOptions(NamedTuple):
    """The user's settings, combined with the caller's state at the moment of the launch."""

    forks_caller: bool  # Whether `start="fork"` was given.
    interpreter: Interpreter
    other_version: tuple[int, ...] | None  # The interpreter's version, if `python=` was given.
    environ: dict[str, str]  # All of the workers' environment variables.
    users_variables: list[str]  # The names that the user has set differently for workers.
    initializer: Callable[[], object] | None
    start_timeout: float
    has_enough_cores: bool  # Whether there is a core for each busy process.
    workdirs_in: str | None  # Where to make the workers' private working folders, if they get any.
    template: str | None  # The folder whose files each private working folder starts with.

    def with_template(self, build: Factory) -> Factory:
        """Make `build` first fill the worker's working folder, if there is a template for that."""
        if self.template:
            return partial(fill_and_build, self.template, build)
        return build
