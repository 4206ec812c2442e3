"""Workers have the plain values of the user's own modules."""

import importlib
import sys

import pytest

from remoteobj import ChildProxy

CONFIG = """
    import argparse, collections, dataclasses, enum, logging, pathlib, threading
    import gymnasium, numpy as np, pydantic
    class Mode(enum.Enum):
        EASY = 1
        HARD = 2
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        size: int = 1
    class Model(pydantic.BaseModel):
        size: int = 1
    class Slotted:
        __slots__ = ("size",)
    class Guarded:
        limit = 1
        def __init__(self):
            self.lock, self.size, self.table = threading.Lock(), 1, list(range(60_000))
    REWARD, GONE, MODE, PATH, LATER, SHAPE = 1, 1, Mode.EASY, pathlib.Path("a"), None, (1, [2])
    LEVELS, SETTINGS = [1], {"a": {"b": 1}, "old": 1, "log": logging.getLogger("x")}
    FROZEN, MODEL, SLOTTED, GUARDED = Frozen(), Model(), Slotted(), Guarded()
    ARGS, ARRAY, COUNTS = argparse.Namespace(size=1), np.zeros(2), collections.defaultdict(int)
    TAGS, SCORE, MISSING, LOCK = {"a"}, abs, object(), threading.Lock()
    def levels(held=LEVELS, missing=MISSING):
        return held, missing is MISSING
"""
GAME = """
    import config, gymnasium
    from config import LEVELS, REWARD, TAGS
    class Game:
        space = gymnasium.spaces.Discrete(config.SIZE)
        def __init__(self, size=config.SIZE):
            self.size = size
    def look(_=None):
        c = config
        return repr([
            c.REWARD, REWARD, hasattr(c, "GONE"), c.MODE, c.PATH, c.LATER, c.SHAPE, c.levels(),
            LEVELS is c.LEVELS is c.ALIAS, c.SETTINGS, c.FROZEN, c.MODEL, c.SLOTTED.size, c.ARGS,
            c.GUARDED.size, c.Guarded.limit, c.ARRAY, c.COUNTS, c.TAGS, TAGS, c.SCORE(2),
            Game.space, Game().size, c.NEW,
        ])
"""


@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_every_kind_of_change(run, start):
    script = f"""
        import config, dataclasses, pathlib
        from remoteobj import ProxyPool
        @dataclasses.dataclass
        class Mine:
            size: int
        config.SIZE = 4
        import game
        c = config
        c.REWARD, c.MODE, c.PATH, c.LATER = 5, c.Mode.HARD, pathlib.Path("b"), Mine(3)
        del c.GONE, c.SETTINGS["old"]
        c.LEVELS.append(2), c.SHAPE[1].append(3)
        c.ALIAS, c.FROZEN, c.TAGS, c.NEW = c.LEVELS, c.Frozen(9), {{"b"}}, [c.Model(size=2)]
        c.SETTINGS["a"]["b"] = c.MODEL.size = c.SLOTTED.size = c.ARGS.size = c.GUARDED.size = 9
        c.Guarded.limit = c.ARRAY[1] = c.COUNTS["x"] = 9
        c.SCORE = lambda x: x * 7
        expected, backend = game.look(), ProcessBackend(start={start!r})
        c.LOCK.acquire()
        with ChildProxy(game.Game, backend=backend) as proxy:
            seen = [proxy.apply_sync(game.look)]
            assert proxy.apply_sync(lambda _: config.LOCK.locked()) == {start == "fork"}
        with ProxyPool(game.Game, 2, backend=backend) as pool:
            c.REWARD = 6
            pool[1].restart()
            seen += [pool[index].apply_sync(game.look) for index in range(2)]
        say([expected, seen])
    """
    result = run(script, config=CONFIG + "    SIZE = 2", game=GAME)
    expected, seen = result.said
    assert seen == [expected] * 3 and result.errors == ""


def test_a_module_of_a_package_that_is_imported_late(backend, tmp_path, monkeypatch, request):
    (tmp_path / "late_package").mkdir()
    (tmp_path / "late_package" / "config.py").write_text("PRIZE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("late_package.config").PRIZE = 5
    request.addfinalizer(lambda: [sys.modules.pop(f"late_package{end}") for end in ("", ".config")])
    with ChildProxy(list, backend=backend()) as proxy:
        read = lambda _: importlib.import_module("late_package.config").PRIZE  # noqa: E731
        assert proxy.apply_sync(read) == 5


def test_modules_that_only_workers_or_their_workers_import(run):
    game = """
        from config import PRIZE
        class Game:
            prize = PRIZE
    """
    script = """
        import config
        from remoteobj import ProxyPool, by_name
        config.PRIZE = 5
        def nested(_):
            with ChildProxy(by_name("game:Game")) as inner:
                return inner.get_sync("prize")
        with ProxyPool(by_name("game:Game"), 2) as pool, ChildProxy(list) as outer:
            other = ProcessBackend(python=sys.executable)
            with ChildProxy(by_name("game:Game"), backend=other) as p:
                say([pool[1].get_sync("prize"), outer.apply_sync(nested), p.get_sync("prize")])
    """
    assert run(script, config="PRIZE = 1", game=game).said == [5, 5, 5]


def test_a_late_import_registers_nothing_twice(run):
    plugin = (
        "import config; assert 'a' not in config.NAMES; config.NAMES.append('a'); config.OWN = 3"
    )
    script = """
        import config, plugin
        config.NAMES.append("b")
        with ChildProxy(lambda: config) as proxy:
            proxy.set_sync("OWN", 2)
            say(proxy.apply_sync(lambda c: [__import__("plugin") and c.NAMES, c.OWN]))
    """
    assert run(script, config="NAMES = []; OWN = 1", plugin=plugin).said == [["a", "b"], 2]


def test_what_cannot_be_sent_is_named_and_an_initializer_sets_it(run):
    config = """
        import numpy as np
        SAME, WORDS, TABLE, LOG = set(map(str, range(60_000))), [0] * 60_000, np.zeros(2**20), None
    """
    script = """
        import config
        def set_up():
            config.WORDS[7] = config.TABLE[7] = 1
            config.LOG = sys.stderr
        set_up()
        with ChildProxy(lambda: config, backend=ProcessBackend(initializer=set_up)) as proxy:
            say(proxy.apply_sync(lambda c: [c.WORDS[7], c.TABLE[7]]))
    """
    result = run(script, config=config)
    named = [line.split()[7] for line in result.errors.splitlines()]
    assert result.said == [1, 1] and named == ["config.WORDS,", "config.TABLE,", "config.LOG,"]


def test_a_client_keeps_its_own_state(run):
    config = """
        import socket
        class Client:
            def __init__(self):
                self.socket, self.other = socket.socketpair()
                self.fd = self.socket.fileno()
        CLIENT = Client()
    """
    script = """
        files = [open(__file__) for _ in range(50)]
        import config
        with ChildProxy(lambda: config.CLIENT) as proxy:
            say(proxy.apply_sync(lambda client: client.fd == client.socket.fileno()))
    """
    assert run(script, config=config).said is True


def test_another_python_keeps_its_optional_imports(run):
    config = """
        PRIZE = 1
        try:
            from colorsys import ONE_THIRD
            HAS_IT = True
        except ImportError:
            ONE_THIRD, HAS_IT = None, False
    """
    script = """
        sys.modules["colorsys"] = None
        import config
        config.PRIZE = 5
        with ChildProxy(lambda: config, backend=ProcessBackend(python=sys.executable)) as proxy:
            say([proxy.get_sync(name) for name in ("PRIZE", "HAS_IT", "ONE_THIRD")])
    """
    assert run(script, config=config).said == [5, True, 1 / 3]


def test_a_variable_that_a_module_reads_too_early_is_named(run):
    script = """
        import config
        backend = ProcessBackend(environ={"LEVEL": "5"})
        with ChildProxy(lambda: [config.LEVEL, os.environ["LEVEL"]], backend=backend) as proxy:
            say(proxy.call_sync("copy"))
    """
    result = run(script, config="import os; LEVEL = os.environ.get('LEVEL', '1')")
    assert result.said == ["1", "5"] and "config reads LEVEL" in result.errors


def test_a_value_that_matches_a_pid_leaves_imports_shared(run, tmp_path):
    counted = "import os; N = os.getpid()\nwith open('imports', 'a') as file: file.write('x')"
    run("import counted; rewards(lambda: counted and Base())", counted=counted)
    assert (tmp_path / "imports").read_text() == "xx"


def test_a_sentinel_that_the_script_adds_to_a_module(run):
    script = """
        import config
        config.UNSET = object()
        config.ALIAS = config.UNSET
        with ChildProxy(list) as proxy:
            say(proxy.apply_sync(lambda _: config.ALIAS is config.UNSET))
    """
    result = run(script, config="SIZE = 1")
    assert result.said is True and result.errors == ""
