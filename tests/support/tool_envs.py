"""Envs as TRL takes them. Workers import this, so it imports neither TRL nor torch."""

import asyncio
import ctypes
import enum
import functools
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Literal

from remoteobj import CallTimeout, WorkerDied


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Refusal(Exception):
    def __init__(self, reason, lock):
        super().__init__(f"refused: {reason}")
        self.lock = lock


class Unrebuildable(Exception):
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return f"locked: {self.lock.locked()}"


class Report:
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return "all is well"


def misbehave(how):
    if how == "crash":
        ctypes.string_at(0)
    if how == "exit":
        os._exit(3)
    if how == "ignore interrupts":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG, signal.SIGINT])
    if how in ("hang", "ignore interrupts"):
        time.sleep(600)
    errors = {
        "raise": KeyError("no such door"),
        "refuse": Refusal("no", threading.Lock()),
        "unrebuildable": Unrebuildable(),
        "own worker died": WorkerDied("the env's own worker died"),
        "own call timed out": CallTimeout("the env's own call timed out"),
        "sys.exit": SystemExit(2),
    }
    if how in errors:
        raise errors[how]


def logged(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


class Adder:
    def add(self, amount: int) -> int:
        """Add to the total.

        Args:
            amount: How much.

        Returns:
            The new total.
        """
        self.moves.append(amount)
        self.reward = float(sum(self.moves))
        return sum(self.moves)


class Game(Adder):
    """Add up to the target."""

    level = 1

    def __init__(self, bonus=0.0, trouble_file=None):
        if trouble_file and Path(trouble_file).exists():
            misbehave(Path(trouble_file).read_text())
        self.bonus, self.lock, self.pid = bonus, threading.Lock(), os.getpid()

    def reset(self, target=3, in_reset=None, in_reward=None, **row):
        misbehave(in_reset)
        self.target, self.moves, self.reward, self._in_reward = target, [], 0.0, in_reward
        return f" Reach {target}."

    def get_reward(self):
        misbehave(self._in_reward)
        return self.reward + self.bonus

    @property
    def distance(self):
        return self.target - sum(self.moves)

    @property
    def fragile(self):
        misbehave("crash")

    def act(self, how: str) -> str:
        """Do something rash.

        Args:
            how: What to do.
        """
        misbehave(how)
        return "done"

    async def act_later(self, how: str = "") -> str:
        """Do something rash, after a while.

        Args:
            how: What to do.
        """
        await asyncio.sleep(600 if how == "hang" else 0)
        misbehave(how)
        return "done later"

    async def add_later(self, amount: int, how: str = "", *, times: int = 1) -> int:
        """Add to the total, and then do something rash.

        Args:
            amount: How much.
            how: What to do.
            times: How often to add.
        """
        total = self.add(amount * times)
        await self.act_later(how)
        return total

    @logged
    def paint(self, colour: Colour, coats: "list[int] | None" = None, *, way: Literal["up"] = "up"):
        """Paint the room.

        Args:
            colour: Of the paint.
            coats: Their thicknesses.
            way: Of the brush.
        """
        return {"colour": colour, "coats": coats}

    @staticmethod
    def rules(name: str) -> Report:
        """Look up the rules.

        Args:
            name: Of the game.
        """
        return Report()

    @classmethod
    def describe(cls):
        return cls.__name__

    def _add_and(self, amount, how):
        self.add(amount)
        misbehave(how)

    def _is_won(self):
        return self.distance == 0

    async def _judge(self):
        return len(self.moves)


class JudgedGame(Game):
    async def get_reward(self):
        return super().get_reward()


class Meeting:
    def reset(self, folder):
        self.folder = Path(folder)

    async def meet(self, count: int) -> int:
        """Blocks, and returns only once `count` envs are in this tool."""
        (self.folder / str(os.getpid())).touch()
        while len(os.listdir(self.folder)) < count:
            time.sleep(0.01)
        return count

    def run_own_loop(self) -> str:
        return asyncio.run(asyncio.sleep(0, "ran"))


class Shell:
    def reset(self):
        command = [sys.executable, "-c", "import time; time.sleep(600)"]
        return [os.getpid(), os.posix_spawn(sys.executable, command, os.environ)]

    def crash(self):
        misbehave("crash")
