"""Each env's latest result, kept in the sheet that brought it.

A sheet is the latest of all its envs or of none: before some of them move on, it is split into a
sheet for each. So an env that stays behind never keeps its neighbours' old results alive, and envs
that step in unison cost no more than one does. Every change is a single store or `update`, which no
interrupt can tear.
"""

from collections.abc import Iterable

from remoteobj._data.messages import DONE, ENV, NO_SLOT, Row, blank_row
from remoteobj._data.obs_buffer import SLOTS
from remoteobj._data.sheets import ALL_MARKS, IDS, SHEET_SLOT, Sheet, row_of, sheet_of


class Latest:
    def __init__(self, envs: int) -> None:
        self._boxes: dict[int, list[Sheet]] = {}  # The envs of a sheet share one box that holds it.
        self.keep_rows(map(blank_row, range(envs)))

    def keep(self, sheet: Sheet) -> None:
        if not (ids := sheet[IDS]):
            return
        box = self._boxes[ids[0]]
        if box[0][IDS] == ids:
            box[0] = sheet
            return
        for env in ids:
            if len((old := self.sheet(env))[IDS]) > 1:
                self.keep_rows(row_of(old, other) for other in old[IDS])
        self._boxes.update(dict.fromkeys(ids, [sheet]))  # noqa: RUF024

    def keep_rows(self, rows: Iterable[Row]) -> None:
        """The rows must be for all the envs of any sheet that they replace."""
        self._boxes.update({row[ENV]: [sheet_of([row])] for row in rows})

    def sheet(self, env: int) -> Sheet:
        return self._boxes[env][0]

    def row(self, env: int) -> Row:
        return row_of(self.sheet(env), env)

    def ended(self) -> list[int]:
        sheets = {id(sheet): sheet for [sheet] in self._boxes.values()}.values()
        return sorted(
            env
            for sheet in sheets
            for env, marks in zip(sheet[IDS], sheet[ALL_MARKS], strict=True)
            if marks & DONE
        )

    def free_slot(self, shares: Iterable[tuple[int, tuple[int, ...]]]) -> int:
        """A slot of the board that holds the latest result of no env in these workers' shares."""
        held = set()
        for _, ids in shares:
            if (sheet := self._boxes[ids[0]][0])[IDS] == ids:
                held.add(sheet[SHEET_SLOT])
            else:
                held.update(self.sheet(env)[SHEET_SLOT] for env in ids)
        for slot in range(SLOTS):
            if slot not in held:
                return slot
        return NO_SLOT
