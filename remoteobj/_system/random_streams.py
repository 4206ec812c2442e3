"""Gives direct access to the memory of the process's global random streams.

Each env has global streams of its own, which are swapped in for each of its steps. `getstate` and
`setstate` would take a hundred times as long as a cheap step can afford. So the states of `random`
and `numpy.random` are read and written as memory.

NumPy publishes one of the addresses. The others are found by making a sample generator, and
searching its memory for a value that it is known to hold. So a Python with another layout raises
an error, and no wrong memory is written.
"""

from __future__ import annotations

import random
import struct
from functools import cache
from typing import Any, NamedTuple

from remoteobj._system.modules import imported

PYTHON_STREAM: Any = random._inst  # The generator behind the functions of `random`.

# NumPy makes normal numbers in pairs. This is whether the second is waiting, and that number.
GAUSSIAN = struct.Struct("id")
# A Mersenne Twister has 624 words and a position among them. The two libraries differ in order.
_NUMPY_TWISTER = struct.Struct("624Ii")
_PYTHON_TWISTER = struct.Struct("i624I")

_SAMPLE_SEED = 0x1234_5678_9ABC_DEF0  # A value that is unlikely to be in memory by chance.
_TORCH_SEARCH_BYTES = 3072


class NumpyMemory(NamedTuple):
    """The state of `numpy.random`."""

    bit_generator: Any  # It owns the memory of `twister`, and so must be kept alive.
    twister: memoryview
    gaussian: memoryview


@cache
def python_memory() -> memoryview:
    """The Mersenne Twister of the `random` module."""
    sample = random.Random(0)
    _, twister_state, _ = sample.getstate()
    *words, position = twister_state
    offset = _offset_in(sample, _PYTHON_TWISTER.pack(position, *words))
    return _memory_at(id(PYTHON_STREAM) + offset, _PYTHON_TWISTER.size)


def numpy_stream() -> Any:
    """The `RandomState` behind the functions of `numpy.random`, which must have been imported."""
    return imported("numpy.random").mtrand._rand


def numpy_memory() -> NumpyMemory | None:
    """The state of `numpy.random`, or `None` if the program gave it another kind of generator."""
    bit_generator = numpy_stream()._bit_generator
    if type(bit_generator).__name__ != "MT19937":
        return None
    twister = _memory_at(bit_generator.ctypes.state_address, _NUMPY_TWISTER.size)
    return NumpyMemory(bit_generator, twister, numpy_gaussian_memory())


@cache
def numpy_gaussian_memory() -> memoryview:
    """The normal number that `numpy.random` may have waiting, in the format `GAUSSIAN`."""
    stream = numpy_stream()
    sample = type(stream)(0)
    sample.normal()
    *_, has_gaussian, gaussian = sample.get_state()
    offset = _offset_in(sample, GAUSSIAN.pack(has_gaussian, gaussian))
    return _memory_at(id(stream) + offset, GAUSSIAN.size)


def seeded_memory(python_seed: int, numpy_seed: tuple[int, ...]) -> bytes:
    """What the memory of `random` and of `numpy.random` would hold after those seeds, end to end.

    This does not touch the global streams, which another thread may be using.
    """
    _, twister_state, _ = random.Random(python_seed).getstate()
    *words, position = twister_state
    python = _PYTHON_TWISTER.pack(position, *words)
    _, key, position, *_ = imported("numpy.random").RandomState(numpy_seed).get_state()
    numpy = _NUMPY_TWISTER.pack(*key.tolist(), position)
    return python + numpy + GAUSSIAN.pack(0, 0.0)


def torch_memory(torch: Any) -> memoryview | None:
    """The state of torch's global stream. Only compare it: torch guards its writes with a mutex.

    The state begins with the seed. It ends with a normal number that may be waiting, and a flag.
    Comparing it only saves time, so the result is `None` if this version of torch differs.
    """

    def draw_normal(generator: Any) -> Any:
        return torch.randn(1, dtype=torch.float64, device="cpu", generator=generator)

    sample = torch.Generator().manual_seed(_SAMPLE_SEED)
    draw_normal(sample)
    # The second draw of an equal generator shows which number `sample` now has waiting.
    twin = torch.Generator().manual_seed(_SAMPLE_SEED)
    draw_normal(twin)
    waiting = draw_normal(twin).item()

    seed_offset = _word_offset(sample._cdata, struct.pack("Q", _SAMPLE_SEED))
    waiting_offset = _word_offset(sample._cdata, struct.pack("d", waiting))
    if seed_offset is None or waiting_offset is None:
        return None
    size = waiting_offset + struct.calcsize("d?") - seed_offset
    return _memory_at(torch.default_generator._cdata + seed_offset, size)


def _memory_at(address: int, size: int) -> memoryview:
    import ctypes  # Here, because a program that isolates no streams does not need it.

    array = (ctypes.c_ubyte * size).from_address(address)
    return memoryview(array).cast("B")


def _offset_in(sample: object, content: bytes) -> int:
    """Where `content` is within the memory of the Python object `sample`."""
    memory = _memory_at(id(sample), object.__sizeof__(sample))
    offset = bytes(memory).find(content)
    if offset < 0:
        raise RuntimeError(
            f"cannot find the state of a {type(sample).__name__} in this Python, so envs cannot "
            "have global random streams of their own. Pass isolate_rng=False"
        )
    return offset


def _word_offset(address: int, word: bytes) -> int | None:
    """Where `word` is within the C++ object at `address`, whose size is unknown."""
    # One word at a time, so that nothing beyond the match is read.
    for offset in range(0, _TORCH_SEARCH_BYTES, len(word)):
        if _memory_at(address + offset, len(word)) == word:
            return offset
    return None
