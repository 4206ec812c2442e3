"""`isolated`, used as TRL uses it. `test_trl.py` has TRL itself."""

import asyncio
import copy
import gc
import inspect
import os
import pickle
import signal
import typing
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import remoteobj.compat.trl
from remoteobj import CallTimeout, ProcessBackend, WorkerDied
from remoteobj.compat.trl import isolated
from tests.support.processes import eventually, is_gone, run_script, start_script
from tests.support.tool_envs import Game, JudgedGame, Meeting, Refusal, Shell

pytestmark = pytest.mark.posix

CRASHED = "The environment crashed, and this episode is over."
TIMED_OUT = "The environment took too long, and this episode is over."
INTERRUPTED = "The tool took too long and was interrupted. You can go on."


def tools_of(env):
    names = [name for name, _ in inspect.getmembers(type(env), inspect.isfunction)]
    methods = {name: getattr(env, name) for name in names if not name.startswith("_")}
    return {
        name: (each.__name__, inspect.getdoc(each), typing.get_type_hints(each), parameters(each))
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
        return str({"error": str(error)})


def together(*coroutines):
    async def gather():
        return await asyncio.gather(*coroutines)

    return asyncio.run(gather())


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
    assert dir(env) == dir(local) and not hasattr(env, "close")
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
        import asyncio, enum, sys, typing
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
        print(asyncio.run(env.turn(side=1)), {{"trl", "torch"}} & sys.modules.keys())
    """
    assert run_script(tmp_path, source) == "slow set()\n"


def test_the_tools_of_several_rollouts_run_at_the_same_time(tmp_path):
    envs = [isolated(Meeting, timeout=30)() for _ in range(3)]
    for env in envs:
        env.reset(folder=tmp_path)
    assert together(*(env.meet(count=3) for env in envs)) == [3, 3, 3]


def test_the_tools_of_one_rollout_run_in_order():
    env = started()
    calls = env.add(1), env.add(2), env.act("crash"), env.add(4)
    assert together(*calls) == [1, 3, CRASHED, CRASHED]


def test_the_model_reads_results_and_errors_as_with_the_local_class():
    env, local = started(), Game()
    troubles = "", "raise", "refuse", "unrebuildable", "own worker died", "own call timed out"
    calls = [(name, {"how": how}) for name in ("act", "act_later") for how in troubles]
    calls += [("act", {}), ("act", {"how": "", "name": 1}), ("act", {"how": "", "self": 1})]
    calls += [("rules", {"name": "go"}), ("paint", {"colour": "red", "coats": [1]})]
    for name, arguments in calls:
        assert use(getattr(env, name), **arguments) == use(getattr(local, name), **arguments)
    with pytest.raises(Refusal):
        asyncio.run(env.act("refuse"))
    assert use(env.act, how="sys.exit") == "{'error': 'SystemExit(2)'}"
    assert env.get_reward() == 0


@pytest.mark.parametrize(
    ("tool", "how", "line"),
    [("act", "crash", CRASHED), ("act_later", "exit", CRASHED), ("act", "hang", TIMED_OUT)],
)
def test_a_lost_worker_fails_one_rollout(tool, how, line, caplog):
    env, other = started(timeout=2), started()
    pid = env.pid
    assert together(env.add(2), other.add(1), getattr(env, tool)(how)) == [2, 1, line]
    assert use(env.add, amount=1) == line
    assert (env.get_reward(), env.reward, other.get_reward()) == (-1, -1, 1)
    (record,) = caplog.records
    assert f"(pid {pid})" in record.message and "restart()" not in record.message

    assert env.reset(target=7) == " Reach 7." and env.pid != pid and is_gone(pid)
    assert use(env.add, amount=4) == "4" and env.get_reward() == env.reward == 4


def test_there_is_no_limit_to_the_crashes():
    env = started()
    for _ in range(8):
        assert env.reset(in_reset="exit") is None and env.get_reward() == -1
    assert env.reset() == " Reach 3." and env.get_reward() == 0


def test_a_failed_rollout_reads_as_one_in_which_nothing_was_done():
    env = started()
    together(env.add(5), env.act("crash"))
    assert (env.moves, env.target, env.distance, env._is_won()) == ([], 5, 5, False)
    assert not hasattr(env, "missing")
    assert (env.reward, env.get_reward(), use(env.add, amount=1)) == (-1, -1, CRASHED)


def test_a_crash_in_a_property_fails_the_rollout():
    env = started()
    assert (env.fragile, env.reward, env.distance) == (-1, -1, 5)


def test_attributes_can_be_read_after_a_crash_in_the_first_reset():
    factory = isolated(Game, failed_reward=-1)
    first, second, third = factory(), factory(), factory()
    assert first.reset(in_reset="crash") is None and use(first.add, amount=1) == CRASHED
    assert (first.bonus, first.distance) == (0, -1)
    second.reset(in_reset="crash")
    third.reset(target=9)
    assert (second.moves, second.reward) == ([], -1)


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
    trouble.unlink()
    assert second.reset() == " Reach 3." and use(second.add, amount=1) == "1"


@pytest.mark.parametrize("tool", ["act", "act_later"])
def test_a_soft_timeout_leaves_the_env_alive(tool):
    env = started(soft_timeout=0.5)
    assert together(env.add(1), getattr(env, tool)("hang"), env.add(2)) == [1, INTERRUPTED, 3]
    assert env.get_reward() == 3


@pytest.mark.parametrize("timeout", [None, 2])
def test_a_tool_that_ignores_its_soft_timeout_fails_the_rollout(timeout):
    env = started(soft_timeout=0.5, timeout=timeout)
    assert use(env.act, how="ignore interrupts") == TIMED_OUT and env.get_reward() == -1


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
    assert use(env.act, how="crash") == CRASHED and env.get_reward() == -2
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
