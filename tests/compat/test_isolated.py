"""`isolated`, used as TRL uses it. `test_trl.py` has TRL itself."""

import asyncio
import copy
import dataclasses
import gc
import inspect
import os
import pickle
import signal
import threading
import typing
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import numpy as np
import pytest

import remoteobj.compat.trl
from remoteobj import CallTimeout, ProcessBackend, SerializationError, WorkerDied
from remoteobj.compat.trl import isolated
from tests.support.processes import eventually, is_gone, run_script, start_script
from tests.support.tool_envs import Game, JudgedGame, Meeting, Refusal, Shell, misbehave

pytestmark = pytest.mark.posix

CRASHED = "The environment crashed, and this episode is over."
TIMED_OUT = "The environment took too long, and this episode is over."
INTERRUPTED = "The tool took too long and was interrupted. You can go on."


def tools_of(env):
    names = [name for name, _ in inspect.getmembers(type(env), inspect.isfunction)]
    methods = {name: getattr(env, name) for name in names if not name.startswith("_")}
    return {
        name: (
            each.__name__,
            inspect.getdoc(each),
            typing.get_type_hints(each),
            parameters(each),
            inspect.iscoroutinefunction(each),
        )
        for name, each in methods.items()
    }


def parameters(method):
    found = inspect.signature(method).parameters.values()
    return [(each.name, each.kind, each.default) for each in found]


def use(tool, /, **arguments):
    """What the model reads."""
    try:
        result = tool(**arguments)
        return str(asyncio.run(result) if inspect.iscoroutine(result) else result)
    except Exception as error:
        return as_error(error)


def as_error(error):
    return str({"error": str(error)})


def together(*coroutines):
    """Their results, with the message of each error in its place."""

    async def gather():
        return await asyncio.gather(*coroutines, return_exceptions=True)

    return [str(each) if isinstance(each, Exception) else each for each in asyncio.run(gather())]


def crash(env):
    assert use(env.act, how="crash") == as_error(CRASHED)


def not_kept(name, cause):
    return pytest.raises(RuntimeError, match=f"env.{name} .*{cause}.*test env.failed")


class Fragile:
    def reset(self): ...

    def act(self, how):
        misbehave(how)


def started(env_class=Game, **options):
    env = isolated(env_class, failed_reward=-1, **options)()
    env.reset(target=5)
    return env


@pytest.mark.parametrize("factory", [Game, partial(Game, 0.5), lambda: Game()])
def test_it_has_the_tools_of_the_class_and_no_others(factory):
    env = isolated(factory)()
    assert tools_of(env) == tools_of(Game())
    assert (type(env).__name__, env.__doc__) == ("Game", Game.__doc__) and isinstance(env, Game)
    assert env.pid != os.getpid()


def test_it_has_the_attributes_of_the_env_and_no_others():
    env, local = started(), Game()
    local.reset(target=5)
    assert use(env.add, amount=2) == use(local.add, amount=2) == "2"
    assert dir(env) == sorted([*dir(local), "failed"]) and not hasattr(env, "close")
    assert (env.reward, env.distance, env.level, env.get_reward()) == (2.0, 3, 1, 2.0)
    assert type(env.moves) is list and env.moves == [2] and not env.lock.locked()
    assert env.describe() == "Game" and asyncio.run(env._judge()) == 1
    env.target = 2
    assert env._is_won() is True


def test_what_the_env_wraps_is_not_its_own():
    class Inner:
        gravity = 9.8
        reset = step = lambda self: None

    class Outer:
        env = Inner()
        reset = step = lambda self: None

    env = isolated(Outer)()
    assert env.env.gravity == 9.8 and not hasattr(env, "gravity") and not hasattr(env, "get_reward")
    assert tools_of(env) == tools_of(Outer()) and isinstance(env, Outer)


def test_envs_have_the_same_type_where_local_ones_would():
    def make(doc):
        class Made:
            def reset(self): ...

            reset.__doc__ = doc

        return Made()

    factories = Game, partial(Game, 1.0), JudgedGame, *map(partial(partial, make), "aab")
    game, bonus, judged, a, another_a, b = [type(isolated(each)()) for each in factories]
    assert game is bonus and a is another_a and len({game, judged, a, b}) == 4


@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_a_class_of_the_script_with_postponed_annotations(tmp_path, start):
    source = f"""
        from __future__ import annotations
        import enum, sys, typing
        from typing import Literal
        from remoteobj import ProcessBackend
        from remoteobj.compat.trl import isolated

        class Side(enum.Enum):
            LEFT = 1

        class Maze:
            def reset(self): ...
            def turn(self, side: Side, pace: Literal["slow"] = "slow") -> str:
                return pace

        factory = isolated(lambda: Maze(), backend=ProcessBackend(start={start!r}))
        env = factory()
        assert typing.get_type_hints(env.turn) == typing.get_type_hints(Maze.turn)
        assert type(env) is type(factory()) and isinstance(env, Maze)
        print(env.turn(side=1), {{"trl", "torch"}} & sys.modules.keys())
    """
    assert run_script(tmp_path, source) == "slow set()\n"


def test_async_tools_of_several_rollouts_overlap_though_they_block(tmp_path):
    envs = [isolated(Meeting, timeout=30)() for _ in range(3)]
    for env in envs:
        env.reset(folder=tmp_path)
    assert together(*(env.meet(count=3) for env in envs)) == [3, 3, 3]
    assert envs[0].run_own_loop() == "ran"  # A plain tool is outside any event loop.


def test_the_tools_of_one_rollout_run_in_order():
    env = started()
    calls = env.add_later(1), env.add_later(2), env.add_later(4, "crash"), env.add_later(8)
    assert together(*calls) == [1, 3, CRASHED, CRASHED]
    assert env.moves == [1, 2]


def test_a_call_whose_task_was_cancelled_still_counts():
    env = started()

    async def abandon_a_call():
        task = asyncio.create_task(env.add_later(1))
        await asyncio.sleep(0)
        task.cancel()

    asyncio.run(abandon_a_call())
    crash(env)
    assert env.moves == [1]


@pytest.mark.parametrize("arguments", [{}, {"amount": 1, "ammount": 1}, {"amount": 1, "self": 1}])
def test_an_async_tool_refuses_wrong_arguments_before_it_is_awaited(arguments):
    with pytest.raises(TypeError) as local:
        Game().add_later(**arguments)
    with pytest.raises(TypeError) as remote:
        started().add_later(**arguments)
    assert str(remote.value) == str(local.value)


def test_async_methods_of_every_form_get_their_arguments():
    class Forms:
        async def reset(self, **row):
            return row

        async def mixed(self, a, b=2, /, c=3, *rest, d=4, **others):
            return a, b, c, rest, d, others

        async def wrapper(*args, **kwargs):
            return args[1:], kwargs

        @staticmethod
        async def static(a=1):
            return a

    def results(env):
        return together(
            env.reset(name=1, env=2),
            env.mixed(0),
            env.mixed(0, c=5, a=6),
            env.mixed(0, 1, 2, 3, d=5),
            env.wrapper(1, name=2),
            env.static(),
            env.static(a=2),
        )

    env = isolated(Forms)()
    assert results(env) == results(Forms())
    assert tools_of(env) == tools_of(Forms())


def test_a_reward_function_gets_the_values_that_methods_return():
    class Judge(Game):
        def solved(self):
            return np.bool_(False)

        def missing(self):
            return {1}

    env = started(Judge)
    assert env.solved() is np.False_
    assert env.missing() == {1}
    report = env.rules("go")
    assert str(report) == "all is well"
    for misuse in bool, lambda report: report == "", lambda report: report.lock:
        with pytest.raises(SerializationError, match=r"rules\(\) has no copy.*lock"):
            misuse(report)


def test_the_model_reads_results_and_errors_as_with_the_local_class():
    env, local = started(), Game()
    troubles = "", "raise", "refuse", "unrebuildable", "own worker died", "own call timed out"
    calls = [(name, {"how": how}) for name in ("act", "act_later") for how in troubles]
    calls += [("act", {}), ("act", {"how": "", "name": 1}), ("act", {"how": "", "self": 1})]
    calls += [("rules", {"name": "go"}), ("paint", {"colour": "red", "coats": [1]})]
    for name, arguments in calls:
        assert use(getattr(env, name), **arguments) == use(getattr(local, name), **arguments)
    with pytest.raises(Refusal):
        env.act("refuse")
    assert use(env.act, how="sys.exit") == "{'error': 'SystemExit(2)'}"
    assert env.get_reward() == 0


@pytest.mark.parametrize(
    ("tool", "how", "line"),
    [("act", "crash", CRASHED), ("act_later", "exit", CRASHED), ("act", "hang", TIMED_OUT)],
)
def test_a_lost_worker_fails_one_rollout(tool, how, line, caplog):
    env, other = started(timeout=2), started()
    pid = env.pid
    assert (env.add(2), other.add(1), env.failed) == (2, 1, False)
    assert use(getattr(env, tool), how=how) == as_error(line)
    assert use(env.add, amount=1) == use(env.add_later, amount=1) == as_error(line)
    assert use(env._is_won) == use(env._judge) == use(env.describe) == as_error(line)
    assert env.failed is True and other.failed is False
    assert (env.get_reward(), env.reward, other.get_reward()) == (-1, -1, 1)
    (record,) = caplog.records
    assert f"(pid {pid})" in record.message and "restart()" not in record.message
    assert "env.failed" in record.message

    assert env.reset(target=7) == " Reach 7." and env.pid != pid and is_gone(pid)
    assert use(env.add, amount=4) == "4" and env.get_reward() == env.reward == 4
    assert env.failed is False


def test_there_is_no_limit_to_the_crashes():
    env = started()
    for _ in range(8):
        assert env.reset(in_reset="exit") is None and env.get_reward() == -1
    assert env.reset() == " Reach 3." and env.get_reward() == 0


def test_a_failed_rollout_has_the_attributes_of_its_last_completed_call():
    env = started()
    pid = env.pid
    env.add(1)
    use(env.add_later, amount=2, how="raise")
    use(env._add_and, amount=3, how="raise")
    env.target = 9
    use(env.add_later, amount=4, how="crash")
    assert (env.moves, env.target, env.level, env.pid) == ([1, 2, 3], 9, 1, pid)
    assert (env.reward, env.get_reward()) == (-1, -1)
    assert not hasattr(env, "missing")
    assert {"moves", "add", "failed"} <= set(dir(env))


def test_slots_class_attributes_and_objects_are_kept():
    @dataclasses.dataclass
    class Board:
        cells: np.ndarray

    class Slotted:
        __slots__ = "_hidden", "board", "empty"
        resets = 0

        def reset(self):
            type(self).resets += 1
            self.board = Board(np.arange(3))
            self._hidden = 7

        def act(self, how):
            self.board.cells[0] = 9
            misbehave(how)

    env = isolated(Slotted)()
    env.reset()
    crash(env)
    assert type(env.board) is Board and env.board.cells.tolist() == [0, 1, 2]
    assert (env.resets, env._hidden) == (1, 7)
    assert not hasattr(env, "empty")


def test_an_attribute_that_was_not_kept_says_why():
    class OneWay:
        def __reduce__(self):
            return int, ("not a number",)

    class Mixed(Fragile):
        def reset(self):
            self.small = np.ones(1000)
            self.array = np.ones(10**6)
            self.lines = [str(number) for number in range(10**6)]
            self.text = "x" * 10**7
            self.nested = {"lock": threading.Lock()}
            self.files = [open(__file__)]  # noqa: SIM115
            self.one_way = OneWay()
            assert self.cached == 1

        @cached_property
        def cached(self):
            return 1

        @cached_property
        def uncached(self):
            return 1

        @property
        def computed(self):
            misbehave("crash")

        def __getattr__(self, name):
            if name != "forwarded":
                raise AttributeError(name)
            return 1

    env = isolated(Mixed)()
    env.reset()
    assert not env.failed  # So the property has not run.
    crash(env)
    assert (env.small.sum(), env.cached) == (1000, 1)
    causes = {
        "more than 4 MiB": ["array", "lines", "text"],
        "could not be pickled.*lock": ["nested"],
        "open file": ["files"],
        "could not be unpickled.*not a number": ["one_way"],
        "computes it on each read": ["computed", "uncached", "forwarded"],
    }
    for cause, names in causes.items():
        for name in names:
            with not_kept(name, cause):
                getattr(env, name, "a default must not hide the error")


def test_a_large_attribute_is_measured_again_only_once_it_has_shrunk():
    class Heavy:
        times_pickled = 0

        def __reduce__(self):
            self.times_pickled += 1
            return bytes, (bytes(10**7),)

    class Hoard(Fragile):
        def reset(self):
            self.items = [Heavy()]

        def times_pickled(self):
            return self.items[0].times_pickled

        def clear(self):
            self.items.clear()

    env = isolated(Hoard)()
    env.reset()
    assert [env.times_pickled() for _ in range(3)] == [1, 1, 1]
    env.clear()
    crash(env)
    assert env.items == []


def test_a_crash_in_a_property_fails_the_rollout():
    env = started()
    with not_kept("fragile", "property"):
        _ = env.fragile
    assert (env.failed, env.reward, env.target) == (True, -1, 5)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_crash_in_reset_leaves_no_attributes(is_first):
    env = isolated(Game, failed_reward=-1)()
    if not is_first:
        env.reset()
        env.add(3)
    assert env.reset(in_reset="crash") is None
    assert (env.failed, env.reward, env.get_reward()) == (True, -1, -1)
    assert use(env.add, amount=1) == as_error(CRASHED)
    for name in "moves", "bonus", "level":
        with not_kept(name, "reset did not complete"):
            getattr(env, name, None)


def test_a_worker_that_dies_while_idle_fails_its_rollout():
    env = started()
    env.add(2)
    os.kill(env.pid, signal.SIGKILL)
    assert (env.failed, env.moves) == (True, [2])


def test_what_the_caller_sets_reaches_the_next_worker():
    env = started()
    env.bonus = 10
    crash(env)
    env.level = 2
    assert (env.bonus, env.level) == (10, 2)
    with pytest.raises(WorkerDied, match=CRASHED):
        env.distance = 0
    with pytest.raises(AttributeError, match="failed cannot be set"):
        env.failed = False
    env.reset()
    assert (env.get_reward(), env.level) == (10, 2)


def test_an_env_with_its_own_failed_is_refused_where_the_two_could_be_confused():
    class WithAttribute(Fragile):
        def reset(self):
            self.failed = 3

    class WithTool(Fragile):
        def failed(self): ...

    env = isolated(WithAttribute)()
    env.reset()
    with pytest.raises(TypeError, match="has its own `failed`.*rename"):
        _ = env.failed
    crash(env)
    with pytest.raises(TypeError, match="has its own `failed`.*rename"):
        _ = env.failed
    with pytest.raises(TypeError, match="has its own `failed`.*rename"):
        isolated(WithTool)()


@pytest.mark.parametrize("score", [lambda env: env.get_reward(), lambda env: env.reward])
@pytest.mark.parametrize("order", [1, -1])
def test_by_default_a_crash_cannot_outscore_a_completed_rollout(score, order):
    def scores(amount, **options):
        factory = isolated(Game, **options)
        completed = factory()
        completed.reset()
        completed.add(amount)
        failed = factory()
        failed.reset(in_reset="exit")
        return sorted(map(score, [completed, failed][::order]))

    assert scores(2) == [0, 2]
    with pytest.raises(ValueError, match="has scored -2.*pass isolated.. a failed_reward"):
        scores(-2)
    assert scores(-2, failed_reward=0.0) == [-2, 0]


@pytest.mark.parametrize("env_class", [Game, JudgedGame])
@pytest.mark.parametrize("how", ["crash", "hang"])
def test_a_worker_that_is_lost_in_get_reward(env_class, how):
    env = started(env_class, timeout=1)
    assert inspect.iscoroutinefunction(env.get_reward) == (env_class is JudgedGame)
    env.reset(in_reward=how)
    assert use(env.get_reward) == "-1.0"
    env.reset()
    assert use(env.get_reward) == "0.0"


def test_a_worker_that_dies_between_rollouts_costs_none():
    env = started()
    os.kill(pid := env.pid, signal.SIGKILL)
    assert eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert env.reset() == " Reach 3." and env.get_reward() == 0


def test_ordinary_errors_outside_tools_are_raised(tmp_path):
    env = started()
    with pytest.raises(KeyError, match="no such door"):
        env.reset(in_reset="raise")
    env.reset(in_reward="own worker died")
    with pytest.raises(WorkerDied, match="the env's own"):
        env.get_reward()
    (trouble := tmp_path / "trouble").write_text("raise")
    with pytest.raises(KeyError, match="no such door"):
        isolated(partial(Game, trouble_file=trouble))()


@pytest.mark.parametrize(("how", "error"), [("crash", WorkerDied), ("hang", CallTimeout)])
def test_a_worker_that_is_lost_in_init_is_raised_only_for_the_first_env(tmp_path, how, error):
    (trouble := tmp_path / "trouble").write_text(how)
    backend = ProcessBackend(start_timeout=2 if how == "hang" else None)
    factory = isolated(partial(Game, trouble_file=trouble), backend=backend, failed_reward=-1)
    with pytest.raises(error):
        factory()
    trouble.unlink()
    first = factory()
    trouble.write_text(how)
    second = factory()
    assert type(second) is type(first) and second.reset() is None and second.get_reward() == -1
    trouble.write_text("raise")
    with pytest.raises(KeyError, match="no such door"):
        second.reset()
    assert second.failed and second.get_reward() == -1
    trouble.unlink()
    assert second.reset() == " Reach 3." and use(second.add, amount=1) == "1"


@pytest.mark.parametrize("tool", ["act", "act_later"])
def test_a_soft_timeout_leaves_the_env_alive(tool):
    env = started(soft_timeout=0.5)
    env.add(1)
    assert use(getattr(env, tool), how="hang") == as_error(INTERRUPTED)
    assert (env.add(2), env.get_reward(), env.failed) == (3, 3, False)


def test_a_tools_timeout_says_whether_its_worker_was_killed():
    env = started(soft_timeout=0.5, timeout=1.5)
    for how, killed in ("hang", False), ("ignore interrupts", True):
        with pytest.raises(CallTimeout) as caught:
            env.act(how)
        assert caught.value.killed is killed


def test_what_an_interrupted_tool_had_done_is_kept():
    env = started(soft_timeout=0.5)
    assert together(env.add_later(1, "hang"), env.add_later(2, "crash")) == [INTERRUPTED, CRASHED]
    assert env.moves == [1]


@pytest.mark.parametrize("timeout", [None, 2])
def test_a_tool_that_ignores_its_soft_timeout_fails_the_rollout(timeout):
    env = started(soft_timeout=0.5, timeout=timeout)
    assert use(env.act, how="ignore interrupts") == as_error(TIMED_OUT) and env.get_reward() == -1


def test_a_worker_outlives_the_thread_that_started_it():
    env = started()
    use(env.act, how="crash")
    with ThreadPoolExecutor() as threads:
        threads.submit(env.reset).result()
    assert use(env.add, amount=1) == "1"


def test_the_factory_can_be_pickled_and_its_envs_cannot():
    factory = isolated(partial(Game, 0.5), timeout=30, backend=ProcessBackend(), failed_reward=-2)
    (first := factory()).reset()
    env = pickle.loads(pickle.dumps(factory))()
    env.reset()
    assert env.get_reward() == 0.5 and type(env) is type(first)
    assert use(env.act, how="crash") == as_error(CRASHED) and env.get_reward() == -2
    for duplicate in pickle.dumps, copy.copy, copy.deepcopy:
        with pytest.raises(TypeError, match="send its factory"):
            duplicate(env)


def test_nothing_is_left_of_a_crashed_or_a_dropped_env():
    factory = isolated(Shell)
    env = factory()
    crashed = env.reset()
    use(env.crash)
    dropped = env.reset()
    assert eventually(lambda: all(map(is_gone, crashed))) and not any(map(is_gone, dropped))
    del env
    gc.collect()
    assert eventually(lambda: all(map(is_gone, dropped)))


@pytest.mark.parametrize("ending", ["exit", "kill"])
@pytest.mark.parametrize("place", ["script", "daemon"])  # The asynchronous trainer uses a daemon.
def test_nothing_is_left_once_the_trainer_has_ended(tmp_path, ending, place):
    source = f"""
        import multiprocessing, os, psutil, signal
        from remoteobj.compat.trl import isolated
        from tests.support.tool_envs import Shell

        class Own(Shell): ...

        def train(factory):
            global envs
            envs = [factory(), factory()]
            for env in envs:
                env.reset()
            print(*(each.pid for each in psutil.Process().children(recursive=True)), flush=True)
            if {ending!r} == "kill":
                os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            spawn = multiprocessing.get_context("spawn")
            process = spawn.Process(target=train, args=[isolated(Own)], daemon=True)
            process.run() if {place!r} == "script" else (process.start(), process.join())
    """
    with start_script(tmp_path, source) as script:
        output, errors = script.communicate(timeout=50)
    pids = list(map(int, output.split()))
    assert len(pids) >= 4 and "Traceback" not in errors
    assert eventually(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env_class": Game()}, TypeError, "takes the env's class.*not a Game"),
        ({"env_class": {"game": Game}}, TypeError, "not a dict"),
        ({"timeout": 0}, ValueError, "timeout must be above 0"),
        ({"soft_timeout": "1"}, TypeError, "soft_timeout must be a number"),
        ({"backend": "ray"}, TypeError, "backend must be"),
        ({"failed_reward": None}, TypeError, "failed_reward must be a number"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        isolated(**{"env_class": Game} | arguments)


def test_nothing_else_is_public():
    assert remoteobj.compat.trl.__all__ == ["isolated"]
