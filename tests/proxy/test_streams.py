import asyncio
import threading
import time

import pytest

from remoteobj import ChildProxy, ClosedError, LocalProxy
from tests.support.envs import Echo


class Talker(Echo):
    made = closed = 0

    def words(self, count, error=None):
        try:
            for index in range(count):
                self.made += 1
                yield index
            if error:
                raise error
        finally:
            self.closed += 1

    async def awords(self, count, error=None):
        try:
            for index in range(count):
                await asyncio.sleep(0)
                self.made += 1
                yield index
            if error:
                raise error
        finally:
            await asyncio.sleep(0)
            self.closed += 1

    async def later(self, items):
        return items

    def slow(self):
        for index in range(3):
            time.sleep(0.2)
            yield index

    def fails_to_close(self):
        try:
            yield 0
        finally:
            raise KeyError("in finally")


def check_streams(proxy):
    for method in "words", "awords":
        proxy.set_sync("made", 0)
        proxy.set_sync("closed", 0)
        assert list(proxy.stream(method, 3)) == [0, 1, 2]

        stream = proxy.stream(method, 9)
        assert next(stream) == 0
        assert proxy.get_sync("made") == 4  # Nothing is read ahead.
        for _ in stream:
            break
        assert (proxy.get_sync("made"), proxy.get_sync("closed")) == (5, 2)
        with pytest.raises(ClosedError, match="left early"):
            next(stream)

        with proxy.stream(method, 9) as stream:
            next(stream)
        assert proxy.get_sync("closed") == 3 and list(stream) == []

        seen = []
        with pytest.raises(KeyError, match="late"):
            seen.extend(proxy.stream(method, 2, error=KeyError("late")))
        assert seen == [0, 1]

    assert list(proxy.stream("later", [None, 1])) == [None, 1]
    with pytest.raises(TypeError, match="not iterable"):
        next(proxy.stream("later", 5))
    with pytest.raises(KeyError, match="in finally"), proxy.stream("fails_to_close") as stream:
        next(stream)
    next(proxy.stream("words", 9))
    assert proxy.get_sync("closed") == 5


@pytest.mark.smoke
def test_items_come_one_at_a_time(make_proxy):
    check_streams(make_proxy(Talker))


def test_an_env_streams_too(make_batch):
    check_streams(make_batch([Talker] * 2).envs[0])


def test_async_for(make_proxy):
    proxy = make_proxy(Talker)

    async def main():
        assert [word async for word in proxy.stream("awords", 3)] == [0, 1, 2]
        async for _ in proxy.stream("words", 9):
            break
        assert await proxy.get("closed") == 2
        async with proxy.stream("awords", 9) as stream:
            assert await anext(stream) == 0
        assert await proxy.get("closed") == 3

    asyncio.run(main())


def test_a_wait_that_is_given_up_loses_no_item():
    async def main(stream):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.1)
        return [word async for word in stream]

    with ChildProxy(Talker) as proxy:
        assert asyncio.run(main(proxy.stream("slow"))) == [0, 1, 2]


def test_an_item_that_cannot_be_pickled_is_a_live_value(tmp_path):
    with ChildProxy(lambda: [[1], threading.Lock(), open(tmp_path / "log", "w")]) as proxy:
        copied, lock, file = proxy.stream("copy")
        assert type(copied) is list
        assert lock.acquire() and proxy.live[1].locked()
        file.write("kept")
        file.close()
    assert (tmp_path / "log").read_text() == "kept"


def test_open_generators_are_closed_before_their_object(make_proxy, tmp_path):
    class Logged:
        def words(self):
            try:
                yield 0
            finally:
                (tmp_path / "generator").touch()

        def close(self):
            (tmp_path / "generator").rename(tmp_path / "both")

    proxy = make_proxy(Logged)
    with proxy.stream("words") as stream:
        next(stream)
        proxy.close()
        assert (tmp_path / "both").exists()
        with pytest.raises(ClosedError):
            next(stream)


def test_a_generator_that_waits_can_be_left():
    class Feed:
        async def items(self):
            yield await asyncio.Event().wait()

        def stop(self):
            raise StopIteration

    async def main(proxy):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.3):
                async for _ in proxy.stream("items"):
                    pass
        assert await proxy.hasattr("items")

    for kind in ChildProxy, LocalProxy:
        with kind(Feed) as proxy:
            asyncio.run(main(proxy))
            with pytest.raises(RuntimeError, match=r"stop\(\) raised StopIteration"):
                list(proxy.stream("stop"))
