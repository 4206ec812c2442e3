"""The proxy interface, on every kind of proxy."""

import asyncio
import os
import threading

import numpy as np
import pytest
from hypothesis import given, settings

from remoteobj import ChildProxy, ClosedError, LocalProxy, ProcessBackend, wait
from tests.support.compare import assert_same
from tests.support.objects import Thing
from tests.support.processes import eventually
from tests.support.values import AWKWARD_ARRAYS, nested_values


@pytest.fixture
def proxy(make_proxy):
    return make_proxy(Thing)


@pytest.fixture
def child(backend, closing):
    return closing(ChildProxy(Thing, backend=backend()))


def test_call_and_apply_reserve_no_keyword(proxy):
    keywords = {"path": 1, "self": 2, "timeout": 3, "fn": 4}
    assert proxy.call_sync("arguments", 0, **keywords) == ((0,), keywords)
    assert proxy.apply(lambda obj, /, **k: (obj.value, k), **keywords).result() == (0, keywords)


def test_dotted_paths(proxy):
    proxy.set("inner.deep.level", 5)
    assert proxy.get_sync("inner.deep.level") == 5
    assert proxy.call_sync("inner.deep.level.bit_length") == 3
    assert proxy.hasattr_sync("inner.deep.level")
    assert not proxy.hasattr_sync("inner.missing.level")


def test_get_never_calls(proxy):
    proxy.set_sync("value", lambda: 1 / 0)
    assert callable(proxy.get_sync("value"))


def test_set_needs_create_for_a_new_name(proxy):
    with pytest.raises(AttributeError, match="create=True"):
        proxy.set_sync("inner.fresh", 1)
    proxy.set_sync("inner.fresh", 1, create=True)
    assert proxy.get_sync("inner.fresh") == 1


@pytest.mark.smoke
def test_both_styles_mix(proxy):
    futures = [proxy.call("add", item) for item in "abcd"]
    assert futures[1].result() == 2
    assert proxy.get_sync("items") == list("abcd")
    assert futures[2].exception() is None
    assert [proxy.result(), proxy.result()] == [1, 4]
    assert [future.result() for future in futures] == [1, 2, 3, 4]
    with pytest.raises(RuntimeError, match="nothing to collect"):
        proxy.result()


def test_result_serves_only_the_calling_thread(proxy):
    for _ in range(3):  # A thread that has ended often passes its id on.
        thread = threading.Thread(target=proxy.call, args=("echo", "theirs"))
        thread.start()
        thread.join()
    seen = []
    thread = threading.Thread(
        target=lambda: (proxy.call("echo", "own"), seen.append(proxy.result()))
    )
    thread.start()
    thread.join()
    assert seen == ["own"]
    with pytest.raises(RuntimeError):
        proxy.result()


def test_errors_are_held_until_collected(proxy):
    future = proxy.call("fail", KeyError("k"))
    assert proxy.call_sync("echo", 1) == 1
    assert isinstance(future.exception(), KeyError)
    with pytest.raises(KeyError):
        future.result()


def test_await_collects(proxy):
    async def main():
        async with proxy:
            value = await proxy.call("echo", 4)
            with pytest.raises(RuntimeError):
                proxy.result()
            return value

    assert asyncio.run(main()) == 4
    assert not proxy.alive


def test_a_local_class_comes_back_as_itself(make_proxy):
    seen = []

    class Point:
        def note(self):
            seen.append("here")

    proxy = make_proxy(lambda: Point)
    assert type(proxy.call_sync("__call__")) is Point
    Point().note()
    assert seen == ["here"]


def test_restart_closes_and_rebuilds(make_proxy, tmp_path):
    proxy = make_proxy(lambda: Thing(tmp_path / "log"))
    proxy.set_sync("value", 9)
    proxy.restart()
    assert proxy.alive and proxy.get_sync("value") == 0
    assert (tmp_path / "log").read_text() == "closed\n"


def test_close_runs_queued_commands_and_then_refuses(make_proxy, tmp_path):
    proxy = make_proxy(lambda: Thing(tmp_path / "log"))
    future = proxy.call("echo", 1)
    proxy.close()
    proxy.close()
    assert future.result() == 1
    assert (tmp_path / "log").read_text() == "closed\n"
    for use in lambda: proxy.call("echo"), lambda: proxy.get_sync("value"), proxy.restart:
        with pytest.raises(ClosedError):
            use()


def test_bad_arguments(make_proxy, proxy):
    with pytest.raises(TypeError, match="builds the object"):
        make_proxy(Thing())
    with pytest.raises(TypeError, match="path"):
        proxy.call(Thing.echo)
    with pytest.raises(TypeError, match="function"):
        proxy.apply("echo")
    assert proxy.alive


@pytest.mark.parametrize(
    "make",
    [
        lambda: ChildProxy(Thing, timeout=0),
        lambda: ChildProxy(Thing, timeout="1"),
        lambda: ChildProxy(Thing, backend=ProcessBackend),
        lambda: ProcessBackend(start="spawn"),
        lambda: ProcessBackend(environ={"A": 1}),
        lambda: ProcessBackend(initializer=3),
        lambda: ProcessBackend(start_timeout=float("nan")),
    ],
)
def test_bad_settings(make):
    with pytest.raises((TypeError, ValueError), match="must"):
        make()


def test_local_proxy_works_by_reference():
    thing, item = Thing(), object()
    with LocalProxy(lambda: thing) as proxy:
        assert proxy.call("add", item).done()
        assert thing.items[0] is item and proxy.pid == os.getpid()


def test_a_child_is_another_process(child):
    assert child.apply_sync(lambda _: os.getpid()) == child.pid != os.getpid()


def test_arguments_are_copied_when_sent(child, tmp_path):
    child.call("wait_for", tmp_path / "go")
    arrays = [np.zeros(size, np.uint8) for size in (10, 10**6, 10**8)]
    futures = [child.apply(lambda _, array: int(array.max()), array) for array in arrays]
    for array in arrays:
        array[:] = 1
    (tmp_path / "go").touch()
    assert [future.result() for future in futures] == [0, 0, 0]


def test_wait_returns_the_first_to_finish(backend, closing, tmp_path):
    slow, fast = (closing(ChildProxy(Thing, backend=backend())) for _ in range(2))
    futures = [slow.call("wait_for", tmp_path / "go"), fast.call("echo", 1)]
    assert wait(futures, count=1) == ([futures[1]], [futures[0]])
    assert wait(futures, timeout=0.05) == ([futures[1]], [futures[0]])
    (tmp_path / "go").touch()
    assert wait(futures) == (futures, [])
    assert fast.result() == 1
    with pytest.raises(ValueError):
        wait(futures, count=3)


def test_the_initializer_runs_before_the_factory(backend):
    def initializer():
        os.environ["PREPARED"] = "yes"

    with ChildProxy(
        lambda: os.environ["PREPARED"], backend=backend(initializer=initializer)
    ) as proxy:
        assert proxy.call_sync("upper") == "YES"
    assert "PREPARED" not in os.environ


@pytest.mark.smoke
def test_awkward_arrays_round_trip(child):
    result = child.call_sync("echo", AWKWARD_ARRAYS)
    assert_same(result, AWKWARD_ARRAYS)
    assert all(array.flags.writeable for array in result.values())


def test_nested_values_round_trip(child):
    @settings(max_examples=60)
    @given(nested_values)
    def check(value):
        assert_same(child.call_sync("echo", value), value)

    check()


def test_assigning_to_a_proxy_is_refused(proxy):
    with pytest.raises(AttributeError, match="use set"):
        proxy.value = 5


@pytest.mark.not_on_ray("a reply may arrive after the next command has started")
def test_done_reads_all_that_has_arrived(child, tmp_path):
    child.call("echo", bytes(30_000))
    future = child.call("echo", bytes(20_000))
    child.call("wait_for", tmp_path / "go")
    assert eventually((tmp_path / "go.started").exists)
    assert future.done()
    (tmp_path / "go").touch()
