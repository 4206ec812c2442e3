"""Which results of `live` are copied, and which stay in the worker."""

import asyncio
import collections
import dataclasses
import datetime
import gc
import os
import sys
import weakref
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from remoteobj import CallTimeout, ChildProxy
from tests.support.envs import Echo

Pair = collections.namedtuple("Pair", "left right")


class Located(Pair):
    def pid(self):
        return os.getpid()


@dataclasses.dataclass
class Node:
    label: str = ""


NAMES = {
    "__name__": __name__,
    "np": np,
    "sys": sys,
    "gc": gc,
    "datetime": datetime,
    "collections": collections,
}
NAMES |= {cls.__name__: cls for cls in (Pair, Located, Node, Path, Fraction)}


class Store(Echo):
    def __init__(self):
        super().__init__()
        self.items = [[]]
        self.array = np.zeros(4)
        self.node = Node()
        self.watched = weakref.WeakValueDictionary()

    def evaluate(self, source):
        return eval(source, NAMES | {"self": self})

    async def evaluate_later(self, source):
        await asyncio.sleep(0)
        return self.evaluate(source)

    def __getitem__(self, source):
        return self.evaluate(source)

    def watch(self, value):
        self.watched[0] = value
        return value


COPIED = [
    "[1, {'a': {2}}, (3, [4]), bytearray(2)]",
    "list(self.array)",
    "self.array + 1",
    "np.arange(6).reshape(2, 3).T",
    "{'obs': np.ones(2), 'info': {}}",
    "Pair(1, 'a'), Path('a'), Fraction(1, 2), datetime.date.min, slice(1), np.str_('a'), int",
]
STAYING = [
    "self.items",
    "self.items[0]",
    "self.array",
    "self.array[1:]",
    "self.watch(np.ones(2))",
    "np.array([self.node])",
    "Node()",
    "Located(1, 2)",
    "Pair([], 1)",
    "collections.Counter('a')",
    "sys.version_info",
    "[Node() for _ in range(2000)]",
]


def is_live(value):
    return hasattr(type(value), "_remoteobj_description")


def check_rule(store):
    def evaluate_later(source):
        return asyncio.run(store.evaluate_later(source))

    for evaluate in store.evaluate, store.__getitem__, evaluate_later:
        for source in COPIED:
            result, expected = evaluate(source), Store().evaluate(source)
            assert (type(result), repr(result)) == (type(expected), repr(expected)), source
        assert [source for source in STAYING if not is_live(evaluate(source))] == []

    fresh, shared, node = store.evaluate("[np.ones(2), {'queue': self.items[0]}, self.node]")
    assert type(fresh) is np.ndarray and type(shared) is dict
    shared["queue"].append(1)
    node.label = "written"
    store.evaluate("self.array[1:]")[0] = 7
    assert (store.items, store.node.label, store.array[1]) == ([[1]], "written", 7)
    assert node is store.node and store.evaluate("[self]")[0] is store
    assert store.evaluate("{'key': lambda other: other is self}")["key"](store)


@pytest.mark.smoke
def test_only_what_cannot_be_told_from_its_copy_is_copied(make_proxy):
    check_rule(make_proxy(Store).live)


@pytest.mark.contract
def test_an_env_follows_the_same_rule(make_batch):
    check_rule(make_batch([Store] * 2).envs[1].live)


def test_a_step_through_live_unpacks_and_the_batch_follows_it(make_batch):
    class Game:
        def reset(self, seed=None, options=None):
            self.info = {"moves": 0}
            return np.zeros(2), self.info

        def step(self, action):
            return np.ones(2), 1.0, True, False, self.info

    batch = make_batch([Game])
    game = batch.envs[0].live
    game.reset(options={"level": []})
    obs, *_, info = game.step([0])
    info["moves"] = 5
    assert type(obs) is np.ndarray and batch.get("info") == [{"moves": 5}]
    assert batch.last.dones.tolist() == [True] and batch.last.obs.tolist() == [[1, 1]]


def test_aliases_and_cycles_in_a_result_hold(make_proxy):
    store = make_proxy(Store).live
    first, second = store.evaluate("[[self.node]] * 2")
    assert first is second and type(first) is list
    whole, part = store.evaluate("(lambda array: (array, array[1:]))(np.zeros(2))")
    part[0] = 1
    assert whole.tolist() == [0, 1]
    cycle = store.evaluate("(lambda items: items.append(items) or items)([])")
    assert cycle[0] is cycle


def test_a_results_methods_run_in_the_worker_under_its_limits():
    with ChildProxy(Store) as proxy:
        assert proxy.live.evaluate("Located(1, 2)").pid() == proxy.pid
        usual = proxy.live.evaluate("__import__('time')")
        limited = proxy.with_options(soft_timeout=0.5).live.evaluate("__import__('time')")
        with pytest.raises(CallTimeout):
            limited.sleep(1000)
        assert usual == limited


def test_dropped_results_are_freed_without_the_collector(make_proxy):
    store = make_proxy(Store).live
    was_enabled = store.evaluate("gc.isenabled(), gc.disable()")[0]
    try:
        nodes = store.evaluate("[self.watch(Node()), Node()]")
        assert not hasattr(nodes[0], "absent") and len(store.watched) == 1
        del nodes
        assert len(store.watched) == 0
    finally:
        store.evaluate("gc.enable()" if was_enabled else "None")


def test_the_classes_of_dropped_results_are_freed_on_both_sides():
    count = "gc.collect(), sum(cls.__name__ == 'Row' for cls in object.__subclasses__())"
    with ChildProxy(Store) as proxy:
        classes = weakref.WeakSet()
        for _ in range(100):
            classes.add(type(proxy.live.evaluate("type('Row', (), {})()")))
        gc.collect()
        assert proxy.live.evaluate(count)[1] == 0 and len(classes) < 50
