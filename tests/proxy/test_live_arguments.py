"""What a `live` call does to its arguments, the caller sees."""

import array
import asyncio
import collections
import contextlib
import dataclasses
import io
import itertools
import random
from functools import partial

import numpy as np
import pytest

from remoteobj import ChildProxy, lend
from tests.support.envs import Echo


class Runner(Echo):
    def __init__(self):
        super().__init__()
        self.own = []

    def run(self, source, value=None):
        names = {"self": self, "value": value, "np": np}
        exec(source, names)
        return names.pop("result", None)

    async def run_later(self, source, value):
        await asyncio.sleep(0)
        return self.run(source, value)

    def run_wrapped(self, source, value):
        return self.run_later(source, value)

    def echo(self, value):
        return value


@dataclasses.dataclass
class Config:
    tags: list
    rate: float = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Opaque:
    count = 0

    def __getstate__(self):
        return {"count": self.count}


def drawn(generator):
    return generator.random()


# How to make an argument, what the call does to it, and how to look at it afterwards.
CHANGES = [
    (lambda: [3, [1]], "value[1].append(2); value.reverse()", repr),
    (lambda: {"a": 1, "b": {2}}, "del value['a']; value['b'].add(3); value['c'] = [4]", repr),
    (lambda: ([],), "value[0].append(np.ones(1))", repr),
    (lambda: collections.Counter("ab"), "value.update('a')", repr),
    (lambda: collections.deque([1], maxlen=2), "value.extend([2, 3])", repr),
    (lambda: bytearray(b"ab"), "value += b'c'", repr),
    (lambda: array.array("i", [1]), "value.append(2)", repr),
    (lambda: memoryview(bytearray(4))[1:], "value[0] = 7", lambda view: bytes(view.obj)),
    (lambda: np.array([np.nan, 1, 2])[::2], "value[1] = 5", lambda view: repr(view.base)),
    (lambda: np.array(["a", None]), "value[1] = 'b'", repr),
    (lambda: random.Random(0), "value.random()", drawn),
    (lambda: np.random.default_rng(0), "value.random()", drawn),
    (lambda: np.random.RandomState(0), "value.normal()", lambda state: state.normal()),
    (lambda: Config([]), "value.tags.append('a'); value.rate = 2", repr),
    (Slotted, "value.count += 1", repr),
    (lambda: [].append, "value(1)", lambda method: method.__self__),
    (lambda: random.Random(0).random, "value()", lambda method: method()),
    (lambda: partial(list.append, []), "value(1)", lambda function: function.args),
    (lambda: io.StringIO().write, "value('a')", lambda method: method.__self__.getvalue()),
]


def check_changes(call):
    for make, source, look in CHANGES:
        expected, ours = make(), make()
        Runner().run(source, expected)
        call(source, ours)
        assert look(ours) == look(expected), source


@pytest.mark.smoke
def test_changes_reach_the_callers_arguments(make_proxy):
    runner = make_proxy(Runner).live
    check_changes(runner.run)
    check_changes(lambda source, value: asyncio.run(runner.run_later(source, value=value)))
    check_changes(lambda source, value: asyncio.run(runner.run_wrapped(source, value)))


def test_changes_that_an_env_makes_reach_them_too(make_batch):
    check_changes(make_batch([Runner]).envs[0].live.run)


def test_a_closure_changes_the_callers_variables(make_proxy):
    seen, calls = [], 0

    def key(number):
        nonlocal calls
        calls += 1
        seen.append(number)
        return number

    make_proxy(lambda: [3, 1]).live.sort(key=key)
    assert (seen, calls) == ([3, 1], 2)


@pytest.mark.posix
def test_a_scripts_function_changes_the_scripts_globals(run):
    script = """
        from remoteobj import ChildProxy
        seen, calls = {"numbers": []}, 0
        def key(number):
            global calls
            calls += 1
            seen["numbers"].append(number)
            return number
        with ChildProxy(lambda: [3, 1] + seen["numbers"]) as numbers:
            numbers.live.sort(key=key)
            numbers.live.sort(key=key)
        say([seen, calls])
    """
    assert run(script).said == [{"numbers": [3, 1, 1, 3]}, 4]


def test_changes_that_come_before_an_error_arrive(make_proxy):
    runner, log = make_proxy(Runner).live, []
    with pytest.raises(ZeroDivisionError):
        runner.run("value.append('plain'); 1 / 0", log)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(runner.run_later("value.append('async'); 1 / 0", log))
    assert log == ["plain", "async"]


def test_the_callers_own_objects_come_back_as_themselves(make_proxy):
    configs = [Config([]), Config([])]
    first, second = configs
    runner, chooser = make_proxy(Runner).live, make_proxy(lambda: random.Random(0)).live
    chooser.choice(configs[:1]).rate = 5
    runner.run("value.reverse()", configs)
    assert first.rate == 5 and configs[0] is second and runner.echo(configs) is configs


def test_an_argument_that_the_worker_keeps_is_returned_live(make_proxy):
    queues = make_proxy(dict).live
    queues.setdefault("a", []).append(1)
    assert queues == {"a": [1]}


def test_the_workers_objects_arrive_in_an_argument_as_live_values(make_proxy):
    runner = make_proxy(Runner).live
    found = [runner.own]
    runner.run("value.append(self.own)", found)
    found[1].append(1)
    assert found[0] is found[1] and runner.own == [1]


@pytest.mark.not_on_ray("nothing can be lent there")
def test_an_iterator_is_used_up_as_it_would_be_here(make_proxy):
    runner, numbers = make_proxy(Runner).live, itertools.count()
    runner.own.extend(number for number in range(2))
    runner.run("next(value), next(value)", numbers)
    assert runner.own == [0, 1] and next(numbers) == 2


def test_any_other_change_is_an_error_whose_remedy_works():
    with ChildProxy(Runner) as proxy:
        runner, opaque = proxy.live, Opaque()
        assert runner.run("result = value.count", opaque) == 0
        with pytest.raises(TypeError, match=r"your Opaque.*lend\(value\)"):
            runner.run("value.count += 1", opaque)
        runner.run("value.count += 1", lend(opaque))
        assert opaque.count == 1
        with pytest.raises(TypeError, match="your ndarray"):
            runner.run("value.shape = 2, 1", np.ones(2))


def test_explicit_commands_only_copy():
    with ChildProxy(Runner) as proxy:
        proxy.call_sync("run", "value.append(1)", items := [])
        assert items == []


def test_a_change_never_overwrites_another_that_was_made_meanwhile():
    async def both(runner, scores):
        calls = [runner.run_later(f"value[{key!r}] = 1", scores) for key in "ab"]
        return await asyncio.gather(*calls, return_exceptions=True)

    with ChildProxy(Runner) as proxy:
        first, second = asyncio.run(both(proxy.live, scores := {}))
        assert first is None and "other code has changed meanwhile" in str(second)
        assert scores == {"a": 1}
        assert asyncio.run(both(proxy.live, lend(scores))) == [None, None]
        assert scores == {"a": 1, "b": 1}


def test_a_generator_changes_its_arguments_as_it_runs(make_proxy):
    class Worker:
        def count(self, log):
            for number in range(2):
                log.append(number)
                yield number
            log.append("failing")
            raise KeyError

        @contextlib.contextmanager
        def session(self, log):
            log.append("entered")
            yield
            log.append("left")

    worker, log = make_proxy(Worker).live, []
    numbers = worker.count(log)
    assert (next(numbers), log) == (0, [0])
    with pytest.raises(KeyError):
        list(numbers)
    with worker.session(log):
        assert log == [0, 1, "failing", "entered"]
    assert log[-1] == "left"


@pytest.mark.not_on_ray("nothing can be lent there")
def test_what_a_lent_callback_changes_reaches_the_worker(make_proxy):
    def raise_rate(config):
        config.rate = 2
        config.tags.append("seen")
        return config

    def visit(runner, callback):
        runner.own.append(config := Config([]))
        return callback(config) is config

    proxy = make_proxy(Runner)
    assert proxy.apply_sync(visit, lend(raise_rate))
    assert proxy.get_sync("own") == [Config(["seen"], 2)]


def test_a_live_method_arrives_as_the_workers_own(make_proxy):
    runner = make_proxy(Runner).live
    runner.run("self.hooks = value", [runner.own.append, lambda: None])
    runner.run("self.hooks[0](self)")
    assert runner.own[0] is runner
