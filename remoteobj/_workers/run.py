"""What a caller knows of the running command, beyond when it last heard from the worker.

This is the caller's half of soft timeouts: see `_host/parts.py`.
"""

import math
from typing import NamedTuple


class Run(NamedTuple):
    seconds: float = 0.0  # That it had run before its last question.
    part_id: int = 0  # That of an env's part. With 0, the whole command is the part.
    part_limit: float = math.inf  # The `seconds` at which an env's part is overdue.
    interrupted_at: float = math.inf  # For passing its soft timeout.
    began_at: float = 0.0  # At the latest.

    def after(self, seconds: float) -> "Run":
        return Run(self.seconds + seconds, *self[1:])  # `_replace` would slow each callback.

    def entering(self, part_id: int, seconds_left: float) -> "Run":
        return Run(self.seconds, part_id, self.seconds + seconds_left, began_at=self.began_at)


NOT_BEGUN = Run()
