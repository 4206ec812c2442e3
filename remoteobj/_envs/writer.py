"""Collects what one command produces in the envs of a shard: carried values, errors, coroutines.

Each env's packed `Row` is not here but in its runner, where the next result overwrites it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from remoteobj._step.frozen import RECORD, Frozen, freeze, freeze_info
from remoteobj._step.obs_buffer import NOWHERE
from remoteobj._step.records import form_of_schema
from remoteobj._step.rows import Extras
from remoteobj._wire.exceptions import Failure


class RowWriter:
    """The outcome of one command. Wherever it is an argument, it is called `out`.

    Each value is frozen at once, because the next env may reuse the same array or dict.
    """

    # Hot path: these are defaults on the class, so that a new writer need not assign them.
    runner: Any = None  # The `EnvRunner` whose env is running.
    switchboard: Any = None  # It loads each env's global random streams, if they must be switched.
    needs_report = False  # The caller must hear of more than the rows.
    defers_endings = False  # An episode that ends gets neither a row nor a reset yet.
    is_spent = False  # The shard is to be recycled instead of finishing this step.
    episodes_begun = 0

    def __init__(self, is_local: bool) -> None:
        self.is_local = is_local  # The values stay in this process: see `freeze`.
        self.slot = NOWHERE  # Where observations go.
        # These three are the carried values of `Rows`.
        self.obs: dict[int, Frozen] = {}
        self.infos: dict[int, Frozen] = {}
        self.extras: dict[int, Extras] = {}
        # The envs whose runners have added a row. The rows of ordinary steps are not listed.
        self.added: set[int] = set()
        self.waiting: dict[int, Any] = {}  # By env, a coroutine that will finish its command.
        self.errors: dict[int, Failure] = {}

    def carry_obs(self, runner: Any, value: Any) -> None:
        """Keep an observation, or a list of its values, for which the slot has no place."""
        self.obs[runner.id] = freeze(value, self.is_local)

    def freeze_info(self, runner: Any, info: dict[Any, Any]) -> Frozen:
        """For `loop_c.c`: freeze an info, and set the form that C tries on the env's next one."""
        frozen = freeze_info(info, self.is_local)
        if type(frozen) is tuple and frozen[0] == RECORD:
            _, schema, _ = frozen
            form = form_of_schema(schema)
            # C does not check whether two keys have the very same array.
            runner.info_form = form if len(form.arrays) < 2 else None
        return frozen

    def fail(self, env: int, failure: Failure) -> None:
        self.errors[env] = failure
        self.needs_report = True


def as_dict(info: Any) -> dict[Any, Any]:
    """What an env has returned as its info, as a dict."""
    if info is None:
        return {}
    if isinstance(info, Mapping):
        return dict(info)
    return {"agents": info}  # Old multi-agent envs give a list of infos, one for each agent.
