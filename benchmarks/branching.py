"""Going back to a state of a TextWorld game: by a snapshot, and by replaying its moves."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import psutil
from tqdm import trange

from benchmarks.contenders import Timer
from benchmarks.workloads import text_games
from remoteobj import AsyncBatch, ProcessBackend
from remoteobj._timing import seconds_per_call

DEPTH = 20


@contextmanager
def _at_depth() -> Iterator[tuple[AsyncBatch, list[str]]]:
    games = text_games()
    with AsyncBatch([partial(games.make_env, 100)]) as batch:
        batch.load(games.make_games()[-1:])
        batch.reset(seed=0)
        moves = []
        for turn in range(DEPTH):
            commands = batch.last.infos["admissible_commands"][0]
            commands = [each for each in commands if not each.startswith("take")]  # Or it is won.
            moves.append(commands[turn % len(commands)])
            assert not batch.step(moves[-1:]).dones[0]
        yield batch, moves


@contextmanager
def going_back(way: str) -> Iterator[Timer]:
    with _at_depth() as (batch, moves):
        snapshot = batch.snapshot()

        def replay() -> None:
            batch.reset(seed=0)
            for move in [*moves, "look"]:
                batch.step([move])

        ways = {
            "replay and step": replay,
            "restore and step": lambda: (batch.restore(snapshot), batch.step(["look"])),
            "restore": lambda: batch.restore(snapshot),
            "snapshot and close": lambda: batch.snapshot().close(),
        }
        yield partial(seconds_per_call, ways[way])


class _Idle:
    def reset(self) -> tuple[int, dict[str, int]]:
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, int]]:
        return 0, 0.0, False, False, {}


@contextmanager
def _in_folder(files: int) -> Iterator[AsyncBatch]:
    """With no `files`, it has no working folder."""
    with TemporaryDirectory() as template:
        for number in range(files):
            Path(template, f"{number}.txt").write_text("a line\n" * 100)
        backend = ProcessBackend(workdir=template if files else None)
        with AsyncBatch([_Idle], backend=backend) as batch:
            batch.reset()
            yield batch


@contextmanager
def restoring(files: int) -> Iterator[Timer]:
    with _in_folder(files) as batch:
        yield partial(seconds_per_call, partial(batch.restore, batch.snapshot()))


def left_by_restores(count: int = 1000) -> int:
    """Folders, mounts and processes, once the batch is closed."""

    def everything() -> set[object]:
        folders = Path(gettempdir()).glob("remoteobj-*")
        mounts = Path("/proc/self/mounts").read_text().splitlines()
        return {*folders, *mounts, *psutil.Process().children(recursive=True)}

    before = everything()
    with _in_folder(100) as batch, batch.snapshot() as snapshot:
        for _ in trange(count, desc="restores", leave=False):
            batch.restore(snapshot)
    return len(everything() - before)


def private_mib_of_snapshots(count: int = 200) -> float:
    """Each is taken one step after the last."""
    with _at_depth() as (batch, _):
        start, snapshots = batch.snapshot(), []
        for index in range(count):
            if index % 50 == 0:
                batch.restore(start)
            batch.step(["look"])
            snapshots.append(batch.snapshot())
        start.close()
        worker = psutil.Process(batch.envs[0].pid)
        others = [each for each in worker.parent().children() if each != worker]
        return float(sum(each.memory_full_info().uss for each in others)) / 2**20
