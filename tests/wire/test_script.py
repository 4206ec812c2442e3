"""A worker has one namespace for the user's script."""

import sys

import pytest

STARTS = pytest.mark.parametrize("start", ["fresh", "fork"])


@STARTS
def test_one_set_of_globals(run, start):
    script = f"""
        BONUS, SEEN, LEVEL = 0, [], 1
        def set_up():
            global BONUS
            BONUS = 7
        class Env(Base):
            def pay(self):
                SEEN.append(LEVEL)
                return BONUS
        backend = ProcessBackend(start={start!r}, initializer=set_up)
        with AsyncBatch([Env], backend=backend) as batch:
            look = lambda env: [env.pay(), SEEN, sys.modules["__main__"].BONUS, LEVEL]
            first = batch.apply(look)
            LEVEL = 2
            second = batch.apply(look)
            SEEN.append("caller")
            say([*first, *second, *batch.apply(look), BONUS])
    """
    assert run(script).said == [[7, [1], 7, 1], [7, [1, 2], 7, 2], [7, ["caller", 2], 7, 2], 0]


def test_a_function_that_is_defined_again_replaces_the_old_one(run):
    script = """
        with ChildProxy(list) as proxy:
            seen = []
            for number in range(4):
                exec(f"def helper(): return {number}")
                if number != 1:
                    seen.append(proxy.apply_sync(lambda _: helper()))
            say(seen)
    """
    assert run(script).said == [0, 2, 3]


def test_what_comes_back_leaves_the_callers_globals_alone(run):
    script = """
        COUNT = 0
        def count(_=None):
            global COUNT
            COUNT += 1
            return COUNT
        with ChildProxy(list) as proxy:
            proxy.apply_sync(count)
            returned = proxy.apply_sync(lambda _: count)
            say([returned(), COUNT, proxy.apply_sync(count)])
    """
    assert run(script).said == [2, 0, 2]


def test_a_cache_lasts_and_may_be_recursive(run):
    script = """
        import functools
        @functools.lru_cache(maxsize=99)
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        class Table:
            @functools.cached_property
            def value(self): return fib(50)
            @functools.cache
            def double(self): return 2 * self.value
        with ChildProxy(Table) as proxy:
            say([proxy.call_sync("double"), proxy.apply_sync(lambda _: fib.cache_info()[2:])])
    """
    assert run(script).said == [2 * 12586269025, [99, 51]]


def test_classes_are_found_by_name(run):
    script = """
        import pickle
        class Unmentioned:
            skill = 6.0
        open("rival", "wb").write(pickle.dumps(Unmentioned()))
        class Env(Base):
            def pay(self):
                assert type(pickle.loads(pickle.dumps(self))) is type(self)
                return pickle.load(open("rival", "rb")).skill
        gymnasium.register("Own-v0", "__main__:Env")
        say(rewards(lambda: gymnasium.make("Own-v0")))
    """
    assert run(script).said == [6, 6]


def test_what_cannot_travel_is_named(run):
    script = """
        import threading
        GUARD = threading.Lock()
        def other(): pass
        class Env(Base):
            def pay(self): return GUARD.locked()
        try:
            rewards(Env)
        except Exception as error:
            absent = ChildProxy(list).apply(lambda _: getattr(sys.modules["__main__"], "other"))
            say([str(error), str(absent.exception())])
    """
    unpicklable, absent = run(script).said
    assert "global GUARD" in unpicklable and "no 'other' from your script" in absent


def test_a_workers_own_children_do_not_run_the_script_again(run, tmp_path):
    script = """
        import multiprocessing
        open("runs", "a").write("x")
        def square(number): return number**2
        def use_pools(_):
            with multiprocessing.get_context("spawn").Pool(1) as spawned:
                with multiprocessing.get_context("fork").Pool(1) as forked:
                    return spawned.apply(abs, [-2]), forked.apply(square, [3]), __file__
        say(ChildProxy(list).apply_sync(use_pools))
    """
    assert run(script).said == [2, 9, str(tmp_path / "train.py")]
    assert (tmp_path / "runs").read_text() == "x"


@STARTS
def test_a_later_function_leaves_shared_memory_shared(run, start):
    script = f"""
        import multiprocessing
        LEVEL = np.frombuffer(multiprocessing.RawArray("d", 1))
        class Env(Base):
            def pay(self): return LEVEL[0]
        with ChildProxy(Env, backend=ProcessBackend(start={start!r})) as proxy:
            LEVEL[0] = 1
            first = proxy.apply_sync(lambda _: LEVEL[0])
            LEVEL[0] = 2
            say([first, proxy.call_sync("pay")])
    """
    assert run(script).said == [1, 2]


def test_defaults_and_closures_keep_up_with_their_globals(run):
    script = """
        import helper
        MISSING, weights = object(), [1]
        policy = helper.make_policy(weights)
        def look(_, first=MISSING, *, second=MISSING): return first is second is MISSING, policy()
        with ChildProxy(list) as proxy:
            before = proxy.apply_sync(look)
            weights[0] = 2
            say([before, proxy.apply_sync(look)])
    """
    helper = "def make_policy(weights): return lambda: weights[0]"
    assert run(script, helper=helper).said == [[True, 1], [True, 2]]


@STARTS
def test_an_instance_comes_back_whatever_its_methods_use_in_the_worker(run, start):
    script = f"""
        import sqlite3
        DB = None
        class Row:
            def source(self): return DB
        def connect(_):
            global DB
            DB = sqlite3.connect("")
            return Row()
        proxy = ChildProxy(list, backend=ProcessBackend(start={start!r}))
        say(type(proxy.apply_sync(connect)) is Row)
    """
    assert run(script).said is True


def test_finding_a_class_by_name_rolls_no_global_back(run):
    script = """
        import pickle
        RATE = 1
        class Rival:
            def rate(self): return RATE
        with ChildProxy(list) as proxy:
            RATE = 2
            load = lambda _, data: (pickle.loads(data).rate(), RATE)
            say(proxy.apply_sync(load, pickle.dumps(Rival())))
    """
    assert run(script).said == [2, 2]


@pytest.mark.matrix
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_a_caller_that_multiprocessing_has_started(run, tmp_path, method, start):
    script = f"""
        import dataclasses, multiprocessing, typing
        with open("runs", "a") as file: file.write("x")
        PRICE, T = 0, typing.TypeVar("T")

        @dataclasses.dataclass
        class Box(typing.Generic[T]):
            item: T

        class Env(Base):
            def pay(self): return PRICE
            def box(self): return Box(PRICE)

        def raise_price(_):
            global PRICE
            PRICE += 1

        def nested(_):
            with ChildProxy(Env) as inner:
                return inner.apply_sync(raise_price) or inner.call_sync("box")

        gymnasium.register("Own-v0", f"{{__name__}}:Env")

        def rank():
            global PRICE
            PRICE, backend = 5, ProcessBackend(start={start!r})
            with ChildProxy(Env, backend=backend) as proxy:
                proxy.apply_sync(raise_price)
                boxes = proxy.call_sync("box"), proxy.apply_sync(nested)
            made = rewards(lambda: gymnasium.make("Own-v0"), backend=backend)
            say([boxes == (Box(6), Box(7)), *made])

        if __name__ == "__main__":
            process = multiprocessing.get_context({method!r}).Process(target=rank)
            process.start(), process.join()
            assert process.exitcode == 0
    """
    assert run(script).said == [True, 5, 5]
    assert len((tmp_path / "runs").read_text()) <= 3  # Never in a worker.


def test_the_scripts_names_for_types(run):
    aliases = """
        from typing_extensions import TypeAliasType
        Score = TypeAliasType("Score", float)
        Tree = TypeAliasType("Tree", list)
        Late = Pair = int
    """
    if sys.version_info >= (3, 12):
        aliases = """
        type Score = float
        type Tree = list[Tree | Score]
        type Late = OnlyForCheckers
        type Pair[T, **Q] = tuple[T, T]
        def generic[T, *Ts, **Q](value: T, call: typing.Callable[Q, T], *more: *Ts): pass
        Base.generic = generic
        """
    script = f"""
        import typing
        {aliases}
        Level, P = typing.NewType("Level", int), typing.ParamSpec("P")
        class Env(Base):
            tree: Tree
            def pay(self, late: Late = 0, call: typing.Callable[P, Pair] = len) -> Score:
                return Score.__value__(Level(3)) + len(Tree.__name__)
        say(rewards(Env))
    """
    assert run(script).said == [7, 7]


def test_a_packages_own_object_that_cannot_be_copied_is_the_workers_own(run, tmp_path):
    script = """
        from loguru import logger
        def log_to_file(): logger.add("log", format="{message}")
        class Env(Base):
            def pay(self): return logger.info("paid") or 1.0
        log_to_file()
        rewards(Env, backend=ProcessBackend(initializer=log_to_file))
    """
    run(script)
    assert (tmp_path / "log").read_text() == "paid\n" * 2
