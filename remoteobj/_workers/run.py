"""What a caller knows of the running command, beyond when it last heard from the worker."""

import math
from collections.abc import Collection
from typing import NamedTuple

from remoteobj._host.caller import PART_UNIT


class Run(NamedTuple):
    seconds: float = 0.0  # That it had run before its last aside.
    part_id: int = 0  # Unless it is in no part: see `_host/caller.py`.
    part_limit: float = math.inf  # The `seconds` at which that is overdue.
    spared: Collection[int] = ()  # The processes that it has not started.
    interrupted_at: float = math.inf  # For passing its soft timeout.
    began_at: float = 0.0  # At the latest.

    def after(self, seconds: float) -> "Run":
        return Run(self.seconds + seconds, *self[1:])  # `_replace` would slow each callback.

    def entering(self, part_id: int, seconds: float, limit: float, spared: list[int]) -> "Run":
        seconds += self.seconds
        if part_id < PART_UNIT and not self.part_id:  # The command itself has begun.
            return self._replace(spared=spared)
        part_id = part_id if part_id > PART_UNIT else 0
        return Run(seconds, part_id, seconds + limit, spared, began_at=self.began_at)


NOT_BEGUN = Run()
