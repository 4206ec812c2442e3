"""Collects the outcome of one command, env by env."""

from collections.abc import Mapping
from typing import Any

from remoteobj._step.frozen import RECORD, Frozen, freeze, freeze_info
from remoteobj._step.obs_buffer import NOWHERE
from remoteobj._step.records import form_of_schema
from remoteobj._step.rows import Extras
from remoteobj._wire.exceptions import Failure


def as_dict(info: Any) -> dict[Any, Any]:
    if info is None or isinstance(info, Mapping):
        return dict(info or {})
    return {"agents": info}  # Old multi-agent envs give a list of infos, one for each agent.


class RowWriter:
    """Each result is copied at once, because the next env may reuse the same array or dict.

    The rows themselves are in the runners.
    """

    runner: Any = None  # The one that is running.
    switchboard: Any = None  # Of the global random streams, if each env has its own.
    needs_report = False  # The caller must hear of more than the rows.
    holds_endings = False  # An episode that ends gets neither a row nor a reset yet.
    is_spent = False
    episodes_begun = 0

    def __init__(self, is_local: bool) -> None:
        self.is_local, self.slot = is_local, NOWHERE
        self.obs: dict[int, Frozen] = {}
        self.infos: dict[int, Frozen] = {}
        self.extras: dict[int, Extras] = {}
        self.added: dict[int, bool] = {}  # Envs that have a new row, if not from the loop itself.
        self.waiting: dict[int, Any] = {}
        self.errors: dict[int, Failure] = {}

    def carry_obs(self, runner: Any, value: Any) -> None:
        self.obs[runner.id] = freeze(value, self.is_local)

    def freeze_info(self, runner: Any, info: dict[Any, Any]) -> Frozen:
        frozen = freeze_info(info, self.is_local)
        if type(frozen) is tuple and frozen[0] == RECORD:
            form = form_of_schema(frozen[1])
            runner.info_form = form if len(form.arrays) < 2 else None  # Two may be one array.
        return frozen

    def fail(self, env: int, failure: Failure) -> None:
        self.errors[env], self.needs_report = failure, True
