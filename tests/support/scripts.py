"""Users' scripts."""

import json
import subprocess
import sys
import textwrap
from types import SimpleNamespace

UNGUARDED = """
import dataclasses, enum, remoteobj
print("started")
LIMIT = 1

class Colour(enum.Enum):
    RED = 1

@dataclasses.dataclass
class Point:
    colour: Colour
    def limit(self):
        return LIMIT

class Oops(Exception):
    pass

class Painter:
    def paint(self, point):
        assert isinstance(point, Point)
        return Point(point.colour)
    def fail(self):
        raise Oops("no")

backend = remoteobj.ProcessBackend(start=START)
with remoteobj.ChildProxy(lambda: Painter(), backend=backend) as proxy:
    point = proxy.call_sync("paint", Point(Colour.RED))
    assert type(proxy.call("fail").exception()) is Oops
LIMIT = 2
print(type(point) is Point, point.colour is Colour.RED, point.limit())
"""


EXPECTED = "started\nTrue True 2\n"

PRELUDE = """
import json, os, signal, sys, time
import gymnasium, numpy as np
from remoteobj import AsyncBatch, ChildProxy, ProcessBackend

def say(value):
    print("RESULT", json.dumps(value, default=lambda each: np.asarray(each).tolist()), flush=True)

class Base(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (8,)), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return np.zeros(8, np.float32), {}
    def step(self, action):
        return np.zeros(8, np.float32), self.pay(), False, False, {}
    def pay(self):
        return 1.0

def rewards(factory, **options):
    with AsyncBatch([factory] * 2, **options) as batch:
        batch.reset()
        return batch.step([0, 0]).rewards
"""


def run_with_modules(folder, script, *arguments, redirect="", **modules):
    """Runs a user's script with `modules` beside it. The result has what it last `said`."""
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(script))
    command = [
        "sh",
        "-c",
        f'exec "$@" {redirect}',
        "sh",
        sys.executable,
        "train.py",
        *arguments,
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=50)
    assert done.returncode == 0, done.stderr
    said = [json.loads(line[7:]) for line in done.stdout.splitlines() if line[:7] == "RESULT "]
    return SimpleNamespace(said=said[-1] if said else None, errors=done.stderr)
