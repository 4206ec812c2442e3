import os
from contextlib import ExitStack, contextmanager
from io import FileIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remoteobj._wire import shm
from remoteobj._wire.channel import Channel
from remoteobj._wire.serialize import dumps, loads
from remoteobj._wire.shm import SharedFile, ShmRegion
from tests.support.compare import assert_same
from tests.support.values import arrays_in, nested_values


class Wire:
    """Two channels, with the test carrying the bytes from one to the other."""

    def __init__(self, stack):
        def pipe():
            reader, writer = os.pipe()
            return stack.enter_context(FileIO(reader)), stack.enter_context(FileIO(writer, "w"))

        file = SharedFile()
        stack.callback(file.close)
        self.tap, writer = pipe()
        reader, self.spout = pipe()
        idle_reader, idle_writer = pipe()
        os.set_blocking(self.tap.fileno(), False)
        self.sender = Channel(idle_reader, writer, *(ShmRegion(file, i, 0) for i in (0, 1)))
        self.receiver = Channel(reader, idle_writer, *(ShmRegion(file, i, 0) for i in (1, 0)))
        self.received = []

    def encode(self, value):
        self.sender.send(self.sender.last_sent + 1, dumps(value))
        data = b""
        while chunk := self.tap.read(1 << 16):
            data += chunk
            self.sender.flush()
        return data

    def feed(self, data):
        for start in range(0, len(data), 4096):
            self.spout.write(data[start : start + 4096])
            while self.receiver.exchange(self.deliver):
                pass

    def deliver(self, number, packet):
        self.received.append((number, loads(packet)))


@contextmanager
def wire():
    with ExitStack() as stack:
        yield Wire(stack)


@settings(max_examples=25)
@given(st.lists(nested_values, min_size=1, max_size=3))
def test_messages_survive_a_split_at_every_byte(values):
    with wire() as line:
        data = b"".join(map(line.encode, values))
        for cut in range(len(data)):
            line.feed(data[:cut])
            line.feed(data[cut:])
            assert_same(line.received, list(enumerate(values, 1)))
            line.received.clear()


@given(nested_values, nested_values, st.data())
def test_a_truncated_message_is_never_delivered(whole, truncated, data):
    with wire() as line:
        first, second = line.encode(whole), line.encode(truncated)
        line.feed(first + second[: data.draw(st.integers(0, len(second) - 1))])
        line.spout.close()
        with pytest.raises(EOFError):
            line.receiver.exchange(line.deliver)
        assert_same(line.received, [(1, whole)])


@given(nested_values)
def test_arrays_arrive_writable_and_aligned(value):
    with wire() as line:
        line.feed(line.encode("shifts what follows") + line.encode(value))
    assert_same(line.received[1][1], value)
    for array in arrays_in(line.received[1][1]):
        assert array.flags.writeable and array.flags.aligned


def test_large_messages_use_shared_memory_until_it_is_full(monkeypatch):
    monkeypatch.setattr(shm, "REGION_BYTES", 61 * 4096)
    values = [np.full(100_000, index, np.uint8) for index in range(4)]
    with wire() as line:
        frames = list(map(line.encode, values))
        line.feed(b"".join(frames))
    assert [len(frame) > 100_000 for frame in frames] == [False, False, True, True]
    assert_same(line.received, list(enumerate(values, 1)))


def test_small_messages_queue_behind_a_full_pipe():
    with wire() as line:
        while len(line.sender.backlog) < 3:
            line.sender.send(line.sender.last_sent + 1, dumps(line.sender.last_sent))
        line.feed(line.tap.read(4096))  # There is room now, but not for jumping the queue.
        line.feed(line.encode(line.sender.last_sent))
    assert line.received == [(n + 1, n) for n in range(line.sender.last_sent)]


@pytest.mark.parametrize("size", [3, 5_000], ids=["in the pipe", "in shared memory"])
def test_an_interrupted_delivery_is_repeated(size):
    with wire() as line:
        line.spout.write(line.encode(np.arange(size)) + line.encode("next"))
        with pytest.raises(ZeroDivisionError):
            line.receiver.exchange(lambda *_: 1 / 0)
        line.receiver.exchange(line.deliver)
    assert_same(line.received, [(1, np.arange(size)), (2, "next")])
