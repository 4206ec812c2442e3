"""What a caller knows of the running command, beyond when it last heard from the worker.

This is the caller's half of soft timeouts: see `_host/timed_sections.py`.
"""

import math
from typing import NamedTuple


class Run(NamedTuple):
    seconds: float = 0.0  # That it had run before its last question.
    section_id: int = 0  # That of an env's timed section. With 0, the whole command is timed.
    section_limit: float = math.inf  # The `seconds` at which that section is overdue.
    interrupted_at: float = math.inf  # For passing its soft timeout.
    began_at: float = 0.0  # At the latest.

    def after(self, seconds: float) -> "Run":
        return Run(self.seconds + seconds, *self[1:])  # `_replace` would slow each callback.

    def entering(self, section_id: int, seconds_left: float) -> "Run":
        return Run(self.seconds, section_id, self.seconds + seconds_left, began_at=self.began_at)


NOT_BEGUN = Run()
