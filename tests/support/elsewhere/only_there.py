"""For workers in other environments. The caller cannot import this, and it runs on Python 3.9."""

import asyncio
import contextvars
import enum
import logging
import os
import subprocess
import sys
import time
import warnings

name = contextvars.ContextVar("name", default=None)


class Colour(enum.Enum):
    RED = 1


class Secret:
    def __init__(self, value):
        self.value = value


class Missing(KeyError, OSError):
    pass


class Mishap(Exception):
    pass


class Thing:
    def __init__(self, *shared):
        self.items, self.colour, self.shared = [], Colour.RED, shared

    def evaluate(self, expression, *values):
        return eval(expression, {"sys": sys, "os": os, "values": values, "self": self})

    def add(self, item: int = 0) -> int:
        """Keep an item."""
        self.items.append(item)
        return len(self.items)

    def secret(self):
        return Secret(7)

    def secrets(self):
        yield Secret(1)
        yield {2}

    def fail(self, is_own=False):
        raise Mishap("odd") if is_own else KeyError("usual")

    def speak(self):
        logging.getLogger("there").warning("a record")
        warnings.warn("a warning", stacklevel=1)

    def run(self, *command):
        return subprocess.check_output(command, text=True).strip()

    def sleep(self, seconds):
        time.sleep(seconds)

    def call_back(self, function, file):
        file.write(b"%d" % function(20))

    async def rename(self, new, seconds=0):
        await asyncio.sleep(seconds)
        old = name.get()
        name.set(new)
        return old

    async def count(self):
        for number in range(3):
            yield number


class Walk:
    """Gymnasium's API, with NumPy values of many kinds."""

    def __init__(self):
        import numpy

        self.np, self.stride = numpy, 1

    def reset(self, seed=None, options=None):
        self.at = seed or 0
        return self.observe(), {}

    def step(self, action):
        if action == -1:
            os.abort()
        self.at += self.stride * int(action)
        info = {"even": self.np.bool_(self.at % 2 == 0), "name": self.np.str_("walk")}
        return self.observe(), self.np.float32(0.5), self.at >= 10, False, info

    def observe(self):
        return {"at": self.np.full(3, self.at, "f4"), "is_far": self.np.bool_(self.at > 5)}


class OddSpace(Walk):
    observation_space = Secret(0)


def double(thing, factor=2):
    return [factor * item for item in thing.items]
