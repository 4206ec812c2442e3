"""Small user scripts say the same on Gymnasium's `AsyncVectorEnv` and on ours."""

import pytest

LOOP = """
if sys.argv[1] == "ours":
    from remoteobj.compat.gymnasium import AsyncVectorEnv
else:
    from gymnasium.vector import AsyncVectorEnv
envs = AsyncVectorEnv([make] * 2, context="fork" if sys.argv[1] == "theirs" else None)
envs.reset(seed=0)
change()
paid = [envs.step([0, 0])[1] for _ in range(2)]
envs.close()
say([paid, afterwards()])
"""
DEFAULTS = "change = afterwards = lambda: None\nmake = lambda: Env()\n"
SCRIPTS = {
    "the command line": """
import settings
class Env(Base):
    def pay(self): return settings.BONUS
""",
    "a manager": """
import multiprocessing
level = multiprocessing.get_context("fork").Manager().list([1.0])
change = lambda: level.append(5.0)
class Env(Base):
    def pay(self): return level[-1]
""",
    "a raw array": """
import multiprocessing
level = np.frombuffer(multiprocessing.RawArray("d", 1))
change = lambda: level.fill(5)
class Env(Base):
    def pay(self): return level[0]
""",
    "globals and caches": """
import functools
STEPS = 0
@functools.cache
def price(): return 6.0
class Env(Base):
    def pay(self):
        global STEPS
        STEPS += 1
        return STEPS * price()
""",
    "a changed spec": """
gymnasium.spec("CartPole-v1").kwargs["sutton_barto_reward"] = True
make = lambda: gymnasium.make("CartPole-v1")
""",
    "a class by name": """
class Env(Base): pass
gymnasium.register("Own-v0", "__main__:Env")
make = lambda: gymnasium.make("Own-v0")
""",
    "a thread that writes": """
import pathlib, tempfile, threading
folder = pathlib.Path(tempfile.mkdtemp(dir="."))
afterwards = lambda: len(list(folder.iterdir()))
class Env(Base):
    def pay(self):
        threading.Timer(0.3, (folder / str(os.getpid())).touch).start()
        return 1.0
""",
    "the environment and the folder": """
os.environ["LEVEL"] = "4"
os.makedirs("run", exist_ok=True), os.chdir("run")
class Env(Base):
    def pay(self): return float(os.environ["LEVEL"]) * os.getcwd().endswith("run")
""",
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", SCRIPTS)
def test_both_say_the_same(run, name):
    script, settings = DEFAULTS + SCRIPTS[name] + LOOP, "import sys; BONUS = float(sys.argv[2])"
    ours, theirs = (run(script, who, "7", settings=settings) for who in ("ours", "theirs"))
    assert ours.said == theirs.said is not None
