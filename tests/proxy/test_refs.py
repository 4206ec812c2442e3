import copy
import gc
import os
import pickle
import threading
from dataclasses import dataclass

import psutil
import pytest

from remoteobj import ChildProxy, ClosedError, SerializationError, WorkerDied
from tests.support.envs import Echo
from tests.support.objects import SIGKILL


class Part:
    def __init__(self, owner, size=0):
        self.owner, self.lock, self.data, self.value = owner, threading.Lock(), b"x" * size, 0

    def part(self):
        return Part(self.owner)

    def add(self, amount):
        self.value += amount
        return self.value

    def close(self):
        self.owner.events.append("closed")

    def __del__(self):
        self.owner.freed += 1


class Machine(Echo):
    def __init__(self):
        super().__init__()
        self.events, self.freed = [], 0

    def part(self, size=0):
        return Part(self, size)

    def own(self):
        self.kept = Part(self)
        return self.kept

    def is_own(self, nested):
        return nested["a"][0].inner is self.kept


@dataclass(frozen=True)
class Box:
    inner: object


def check_references(proxy):
    part = proxy.ref("own").result()
    first = part.call("add", 2)
    assert proxy.get_sync("kept.value") == 2 and first.result() == 2
    assert proxy.call_sync("is_own", nested={"a": (Box(part),)}) is True
    assert part.apply_sync(lambda ours, theirs: ours is theirs, part) is True
    assert (part.pid, part.alive) == (proxy.pid, True)
    assert repr(part) == f"<Ref of Part, pid {proxy.pid}: running>"

    with part.ref_sync("part") as inner:
        assert inner.live.add(3) == 3
    assert proxy.get_sync("freed") == 1 and not inner.alive
    with pytest.raises(ClosedError, match="reference is closed"):
        inner.call("add", 1)
    with pytest.raises(ClosedError, match="reference is closed"):
        proxy.call_sync("is_own", [inner])

    proxy.ref_sync("part")
    proxy.live.part().part()
    assert (proxy.get_sync("freed"), proxy.get_sync("events")) == (4, [])
    with pytest.raises(AttributeError, match="missing"):
        proxy.ref_sync("missing")


@pytest.mark.smoke
def test_a_reference_reaches_its_object_and_lets_go_of_it(make_proxy):
    check_references(make_proxy(Machine))


@pytest.mark.contract
def test_an_env_has_references_too(make_batch):
    batch = make_batch([Machine] * 2)
    for env in batch.envs:
        check_references(env)


def test_a_reference_is_refused_anywhere_else(make_proxy):
    ours, other = make_proxy(Machine), make_proxy(Machine)
    theirs = other.ref_sync("part")
    with pytest.raises((SerializationError, ReferenceError), match="belongs to another worker"):
        ours.call_sync("events.append", [theirs])
    assert ours.get_sync("events") == []
    for duplicate in copy.copy, copy.deepcopy, lambda ref: pickle.loads(pickle.dumps(ref)):
        with pytest.raises(TypeError, match="cannot be pickled or copied|its own worker"):
            duplicate(theirs)

    other.restart()
    with pytest.raises(ClosedError, match="restarted"):
        theirs.call("add", 1)
    with pytest.raises(ClosedError, match="restarted"):
        other.call_sync("events.append", theirs)
    fresh = other.ref("part")
    assert other.result() is fresh.result()
    other.close()
    with pytest.raises(ClosedError):
        fresh.result().get("value")
    fresh.result().close()


def test_an_env_refuses_the_reference_of_a_proxy(make_batch, closing):
    batch, theirs = make_batch([Machine] * 2), closing(ChildProxy(Machine)).ref_sync("part")
    with pytest.raises((SerializationError, ReferenceError), match="belongs to another worker"):
        batch.call("events.append", theirs)
    assert batch.get("events") == [[], []]


def test_a_reference_ends_with_its_worker():
    with ChildProxy(Machine) as proxy, ChildProxy(Machine, on_crash="restart") as restarting:
        for owner in proxy, restarting:
            part = owner.ref_sync("part")
            with pytest.raises(WorkerDied):
                part.apply_sync(lambda _: os.kill(os.getpid(), SIGKILL))
            with pytest.raises(WorkerDied if owner is proxy else ClosedError):
                part.get_sync("value")


def test_a_reference_keeps_its_proxy_open_and_no_longer():
    part = ChildProxy(Machine).ref_sync("part")
    gc.collect()
    assert part.call_sync("add", 1) == 1
    pid, _ = part.pid, part.ref("part")
    del part, _
    gc.collect()
    assert not psutil.pid_exists(pid)


def test_call_names_the_ways_to_leave_a_result_there(make_async, closing):
    for proxy in closing(ChildProxy(Machine)), make_async([Machine]).envs[0]:
        with pytest.raises(SerializationError, match=r"use live, ref\(\) or stream\(\)"):
            proxy.call_sync("part")


@pytest.mark.release
def test_references_that_are_dropped_leave_memory_flat():
    with ChildProxy(Machine) as proxy:
        sizes, processes = [], [psutil.Process(proxy.pid), psutil.Process()]
        for count in 1000, 100_000:
            for _ in range(count // 100):
                futures = [proxy.ref("part", 1000) for _ in range(100)]
                assert all(future.result() for future in futures)
            del futures
            sizes.append([process.memory_info().rss for process in processes])
        assert proxy.get_sync("freed") == 101_000
    assert all(after - before < 4 * 2**20 for before, after in zip(*sizes, strict=True))
