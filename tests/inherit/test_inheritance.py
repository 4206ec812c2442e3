"""What a worker gets from the caller."""

import multiprocessing
import os
import random
import sys
from types import ModuleType
from unittest.mock import MagicMock

import numpy as np
import pytest

from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, SerializationError
from tests.support.envs import Echo


def test_the_command_line_of_any_length(backend, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "é", "x" * 500_000])
    with ChildProxy(list, backend=backend()) as proxy:
        assert proxy.apply_sync(lambda _: sys.argv) == sys.argv


@pytest.mark.not_on_ray("it has no environ")
def test_pythonpath_in_environ(backend, tmp_path):
    (tmp_path / "only_there.py").write_text("VALUE = 4")
    with ChildProxy(list, backend=backend(environ={"PYTHONPATH": str(tmp_path)})) as proxy:
        assert proxy.apply_sync(lambda _: __import__("only_there").VALUE) == 4


def test_the_start_method(run):
    script = """
        import multiprocessing
        multiprocessing.set_start_method("forkserver")
        with ChildProxy(lambda: multiprocessing) as proxy:
            say(proxy.call_sync("get_start_method"))
    """
    assert run(script).said == "forkserver"


def test_a_proxy_that_needs_no_numpy_has_none(run):
    script = """
        with ChildProxy(list) as proxy:
            proxy.call_sync("append", bytes(10**6))
            say(proxy.apply_sync(lambda _: sorted({"numpy", "asyncio"} & set(sys.modules))))
    """
    assert run(script).said == []


LEFT_BY_IMPORT = {
    "a file": ("FILE = open(__file__, 'rb', buffering=0)", "FILE.read(1) == b'i'"),
    "a socket": (
        "ours, theirs = socket.socketpair(); theirs.send(b'x'); ours.setblocking(False)",
        "ours.recv(1) == b'x'",
    ),
    "a database": (
        "DB = sqlite3.connect('db'); DB.execute('create temp table t (a)')",
        "DB.execute('insert into t values (1)').lastrowid == 1",
    ),
    "shared memory": ("MAP = mmap.mmap(-1, 1)", "MAP[0] == 0 and MAP.write(b'x')"),
    "a handler": (
        "signal.signal(signal.SIGTERM, print)",
        "signal.getsignal(signal.SIGTERM) is print",
    ),
    "a child that a thread waits for": (
        "import queue, subprocess, threading; started = queue.Queue()\n"
        "def keep(): started.put(cat := subprocess.Popen('cat', stdin=-1)); cat.wait()\n"
        "threading.Thread(target=keep, daemon=True).start(); CAT = started.get()",
        "os.getpgid(CAT.pid) == os.getpid()",
    ),
    "an exit hook": ("atexit.register(int); me = os.getpid().__int__", "me() == os.getpid()"),
    "a draw": ("draw = random.random().hex", "not open(draw(), 'x').close()"),
    "a class's generator": (
        "class Env: rng = random.Random()",
        "not open(f'{Env.rng.random()}', 'x').close()",
    ),
    "a generator": ("RNG = random.Random()", "not open(f'{RNG.random()}', 'x').close()"),
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", LEFT_BY_IMPORT)
def test_each_worker_is_as_if_it_had_imported_for_itself(run, name):
    setup, check = LEFT_BY_IMPORT[name]
    module = (
        f"import atexit, mmap, os, random, signal, socket, sqlite3\n{setup}\n"
        f"def check(_): return bool({check})"
    )
    script = """
        import left, logging
        logging.basicConfig(level="INFO")
        with AsyncBatch([lambda: left and Base()] * 2) as batch:
            say([batch.envs[env].apply_sync(left.check) for env in range(2)])
    """
    result = run(script, left=module)
    (line,) = result.errors.splitlines()
    assert result.said == [True, True] and line.startswith("INFO") and "importing left " in line


@pytest.mark.matrix
@pytest.mark.parametrize("folder", ["lib/site-packages", "target"])
@pytest.mark.parametrize("way", ["PYTHONPATH", ".pth"])
def test_packages_are_shared_wherever_they_are_installed(run, tmp_path, monkeypatch, folder, way):
    (package := tmp_path / folder / "library").mkdir(parents=True)
    (package / "__init__.py").write_text(
        "import random; RNG = random.Random(); print('x', end='', file=open('imports', 'a'))"
    )
    if folder == "target":
        (metadata := package.with_name("library-1.dist-info")).mkdir()
        (metadata / "RECORD").write_text("library/__init__.py,,\n")
    (tmp_path / "more.pth").write_text(str(package.parent))
    if way == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(package.parent), os.pathsep)
    script = f"""
        if {way == ".pth"}: __import__("site").addsitedir(".")
        import library
        rewards(lambda: library and Base())
    """
    assert run(script).errors == "" and (tmp_path / "imports").read_text() == "xx"


@pytest.mark.release
def test_many_modules_that_are_not_shared_are_a_warning(run, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "busy.py").write_text("import gymnasium, signal; signal.signal(15, print)")
    monkeypatch.setenv("PYTHONPATH", str(folder), os.pathsep)
    errors = run("import busy; rewards(lambda: busy and Base())").errors
    assert errors.count("because importing busy leaves a signal handler") == 1


@pytest.mark.matrix
@pytest.mark.parametrize("stand_in", [None, MagicMock(), ModuleType("stub")], ids=type)
@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_libraries_that_are_blocked_or_mocked(monkeypatch, stand_in, start):
    for name in "torch", "gym", "gym.envs.registration":
        monkeypatch.setitem(sys.modules, name, stand_in)
    backend = ProcessBackend(start=start)
    with AsyncBatch([lambda: Echo(0, 99)] * 2, backend=backend, isolate_rng=True) as batch:
        batch.reset(seed=0)
        assert [batch.step([0, 0]).rewards[0] for _ in range(20)][-1] == 20


def test_imports_that_leave_nothing_are_shared(run, tmp_path):
    script = """
        import counted
        rewards(lambda: counted and Base())
    """
    run(script, counted="with open('imports', 'a') as file: file.write('x')")
    assert (tmp_path / "imports").read_text() == "xx"  # The caller's, and one for all workers.


def test_installed_packages_are_shared_even_if_the_users_module_is_not(run):
    script = """
        import left
        with AsyncBatch([lambda: left and Base()] * 2) as batch:
            say(len(set(batch.apply(lambda _: id(sys.modules["gymnasium"].Env)))))
    """
    assert run(script, left="import gymnasium; FILE = open(__file__)").said == 1


def test_multiprocessings_shared_objects_stay_shared(run):
    script = """
        import multiprocessing
        spawn = multiprocessing.get_context("spawn")
        level, array, event = spawn.Value("d"), spawn.Array("d", 2), spawn.Event()
        queue, lock = spawn.Queue(), spawn.Lock()
        listed = multiprocessing.get_context("fork").Manager().list([0])
        view = np.frombuffer(spawn.RawArray("d", 4))[1::2]
        lock.acquire()
        class Env(Base):
            def pay(self):
                queue.put("paid")
                held = not lock.acquire(False)
                return level.value + array[1] + event.is_set() + held + listed[0] + view[1]
        with AsyncBatch([Env] * 2, on_crash="restart") as batch:
            batch.reset()
            os.kill(batch.envs[1].pid, signal.SIGKILL)
            batch.step([0, 0])
            batch.reset()
            level.value = array[1] = listed[0] = view[1] = 1
            event.set()
            paid = batch.step([0, 0]).rewards
        say([paid, [queue.get(timeout=5) for _ in range(3)]])
    """
    result = run(script)
    assert result.said == [[6, 6], ["paid"] * 3] and "copy" not in result.errors


def test_what_only_a_fork_can_share_says_so():
    level = multiprocessing.get_context("fork").Value("d")
    with pytest.raises(SerializationError, match='start="fork"'):
        ChildProxy(lambda: level)
    with ChildProxy(lambda: level, backend=ProcessBackend(start="fork")) as proxy:
        level.value = 3
        assert proxy.get_sync("value") == 3


@pytest.mark.matrix
@pytest.mark.parametrize("start", ["fresh", "fork"])
@pytest.mark.parametrize("made_first", [True, False])
def test_the_callers_shared_memory_outlives_the_workers(run, start, made_first):
    script = f"""
        from multiprocessing.shared_memory import SharedMemory
        first = {made_first} and SharedMemory(create=True, size=8)
        with ChildProxy(list, backend=ProcessBackend(start={start!r})) as proxy:
            table = first or SharedMemory(create=True, size=8)
            attach = lambda held, name: held.append(SharedMemory(name))
            proxy.apply_sync(attach, table.name)
            children = lambda _: open(f"/proc/self/task/{{os.getpid()}}/children").read()
            say(proxy.apply_sync(children))
        table.unlink()
    """
    result = run(script)
    assert (result.said, result.errors) == ("", "")


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["ChildProxy(make)", "AsyncBatch([make] * 2, workers=1).envs[1]"])
def test_a_changed_spec_survives_the_import_of_its_package(run, kind):
    module = """
        import gymnasium
        gymnasium.register("Own-v0", "gymnasium.envs.classic_control:CartPoleEnv", 0, False, 5)
    """
    script = f"""
        import own_envs
        gymnasium.spec("Own-v0").max_episode_steps = 7
        def make():
            import own_envs, gymnasium
            return gymnasium.make("Own-v0")
        say({kind}.get_sync("_max_episode_steps"))
    """
    result = run(script, own_envs=module)
    assert (result.said, result.errors) == (7, "")


def test_old_gyms_registry(run):
    modules = {"gym": "import sys; registry = {}; register = registry.__setitem__\n"}
    modules["gym"] += (
        "sys.modules['gym.envs'] = sys.modules['gym.envs.registration'] = sys.modules['gym']"
    )
    script = """
        import gym
        gym.register("Old-v0", "spec")
        say(ChildProxy(lambda: gym.registry).call_sync("copy"))
    """
    assert run(script, **modules).said == {"Old-v0": "spec"}


@pytest.mark.matrix
@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_a_seeded_caller_gives_the_same_draws_again(run, start):
    script = f"""
        import random
        random.seed(0), np.random.seed(0)
        draw = lambda _: [random.random(), np.random.random()]
        backend = ProcessBackend(start={start!r})
        with AsyncBatch([Base] * 2, backend=backend) as batch:
            say([*batch.apply(draw), ChildProxy(list, backend=backend).apply_sync(draw), draw(0)])
    """
    first = run(script).said
    assert first == run(script).said and len(set(np.ravel(first))) == 8
    assert first[-1] == [random.Random(0).random(), np.random.RandomState(0).random()]


def test_a_restarted_worker_draws_anew(backend):
    with ChildProxy(lambda: random, backend=backend()) as proxy:
        first, pid = proxy.call_sync("random"), proxy.pid
        proxy.restart()
        assert proxy.call_sync("random") != first and proxy.pid not in (pid, os.getpid())


@pytest.mark.not_on_ray("it shares no files")
def test_an_end_of_a_pipe_is_never_taken_for_another_file(backend):
    ours, theirs = multiprocessing.Pipe()
    with ChildProxy(lambda: [theirs], backend=backend()) as proxy:
        proxy.apply_sync(lambda ends: ends[0].send("by the factory"))
        assert ours.recv() == "by the factory"
        later, _ = multiprocessing.Pipe()
        with pytest.raises(AttributeError, match="cannot send.*belongs to another process"):
            proxy.apply_sync(lambda _, end: end.send(1), later)
        with pytest.raises(AttributeError, match="cannot recv.*belongs to another process"):
            proxy.apply_sync(lambda _: multiprocessing.Pipe())[0].recv()


def test_an_end_of_a_pipe_that_a_fork_has_inherited_can_be_an_argument():
    ours, theirs = multiprocessing.Pipe()
    with ChildProxy(list, backend=ProcessBackend(start="fork")) as proxy:
        for turn in range(2):
            proxy.apply_sync(lambda _, end, value: end.send(value), theirs, turn)
            assert ours.recv() == turn
