"""The process's global random streams: views of their memory, and seeds that follow from them.

`getstate` and `setstate` would take a hundred times as long as a cheap env's step has to spare. So
the states of `random` and `numpy.random` are reached as memory. NumPy publishes one address. The
others are found by looking for a known value, so a Python that differs raises an error.
"""

from __future__ import annotations

import math
import pickle
import random
import struct
from functools import cache, partial
from typing import Any, NamedTuple

from remoteobj._system.modules import imported

Seeds = dict[str, int]  # By the name of the module that has the stream.

PYTHON_STREAM: Any = random._inst

_TWISTER = struct.Struct("624Ii")  # NumPy's: the words, and the position among them.
_PYTHON_TWISTER = struct.Struct("i624I")
_GAUSSIAN = struct.Struct("id")  # Whether a second normal number is waiting, and that number.
_SAMPLE_SEED = 0x1234_5678_9ABC_DEF0
_MOST_TORCH_BYTES = 3072


class NumpyMemory(NamedTuple):
    bit_generator: Any  # It owns the memory of `twister`.
    twister: memoryview
    gaussian: memoryview


def _view(address: int, size: int) -> memoryview:
    import ctypes

    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def _offset_in(sample: object, content: bytes) -> int:
    offset = bytes(_view(id(sample), object.__sizeof__(sample))).find(content)
    if offset < 0:
        raise RuntimeError(
            f"cannot find the state of a {type(sample).__name__} in this Python, so envs cannot "
            "have global random streams of their own. Pass isolate_rng=False"
        )
    return offset


@cache
def python_memory() -> memoryview:
    sample = random.Random(0)
    *words, position = sample.getstate()[1]
    offset = _offset_in(sample, _PYTHON_TWISTER.pack(position, *words))
    return _view(id(PYTHON_STREAM) + offset, _PYTHON_TWISTER.size)


def numpy_stream() -> Any:
    return imported("numpy.random").mtrand._rand


def numpy_memory() -> NumpyMemory | None:
    """`None` if the program has put a generator of another kind behind `numpy.random`."""
    bit_generator = numpy_stream()._bit_generator
    if type(bit_generator).__name__ != "MT19937":
        return None
    twister = _view(bit_generator.ctypes.state_address, _TWISTER.size)
    return NumpyMemory(bit_generator, twister, _gaussian_memory())


@cache
def _gaussian_memory() -> memoryview:
    sample = type(numpy_stream())(0)
    sample.normal()
    *_, has_gaussian, gaussian = sample.get_state()
    offset = _offset_in(sample, _GAUSSIAN.pack(has_gaussian, gaussian))
    return _view(id(numpy_stream()) + offset, _GAUSSIAN.size)


def torch_memory(torch: Any) -> memoryview | None:
    """The state of torch's global stream, only to be compared: torch guards it with a mutex.

    It begins with the seed, and ends with a normal number that may be waiting, and its flag. This
    only saves time, so it is `None` for a version of torch that keeps the state in another way.
    """
    sample = torch.Generator().manual_seed(_SAMPLE_SEED)
    twin = torch.Generator().manual_seed(_SAMPLE_SEED)
    draw = partial(torch.randn, 1, dtype=torch.float64, device="cpu")
    draw(generator=sample)
    draw(generator=twin)
    waiting = draw(generator=twin).item()
    start = _word_offset(sample._cdata, struct.pack("Q", _SAMPLE_SEED))
    end = _word_offset(sample._cdata, struct.pack("d", waiting))
    if start is None or end is None:
        return None
    return _view(torch.default_generator._cdata + start, end - start + struct.calcsize("d?"))


def _word_offset(address: int, word: bytes) -> int | None:
    """Word by word, so that nothing beyond the object is read."""
    offsets = range(0, _MOST_TORCH_BYTES, len(word))
    return next((at for at in offsets if _view(address + at, len(word)) == word), None)


def derive_seed(*parts: Any) -> int:
    return random.Random(pickle.dumps(parts)).getrandbits(63)


class _Requests:
    """Counts the requests for root seeds since each stream was last seeded.

    Two batches in a row need different seeds, and a program that seeds its streams again needs the
    same ones again. The streams' states are equal in both cases. So each request leaves a mark that
    changes no draw and no state, and that seeding wipes out.
    """

    def __init__(self) -> None:
        self._python_count = 0
        self._numpy_count = 0
        self._waiting_gaussian: float | None = None

    def count_for_python(self) -> int:
        """Seeding assigns `gauss_next`. The mark is that only the class has that attribute."""
        attributes = vars(PYTHON_STREAM)
        waiting = attributes.get("gauss_next")
        is_marked = "gauss_next" not in attributes
        if waiting is None:
            random.Random.gauss_next = None  # type: ignore[attr-defined]
            attributes.pop("gauss_next", None)
        else:  # That number is needed, so it serves as the mark.
            is_marked = waiting is self._waiting_gaussian
        self._waiting_gaussian = waiting
        self._python_count = self._python_count + 1 if is_marked else 0
        return self._python_count

    def count_for_numpy(self) -> int:
        """Seeding sets an unused number to 0.0. The mark is -0.0 there."""
        memory = _gaussian_memory()
        is_used, number = _GAUSSIAN.unpack(memory)
        if is_used:
            return self._python_count
        is_marked = math.copysign(1, number) < 0
        memory[-8:] = struct.pack("d", -0.0)
        self._numpy_count = self._numpy_count + 1 if is_marked else 0
        return self._numpy_count


_requests = _Requests()


def new_root_seeds() -> Seeds:
    """A seed that follows from each stream that the program has, without drawing from it."""
    python_count = _requests.count_for_python()
    roots = {"random": derive_seed(python_count, random.getstate())}
    if imported("numpy.random"):
        state = numpy_stream().get_state(legacy=False)
        state["gauss"] = state["gauss"] if state["has_gauss"] else None
        roots["numpy.random"] = derive_seed(_requests.count_for_numpy(), state)
    if torch := imported("torch"):  # It has no room for a mark.
        roots["torch"] = derive_seed(python_count, torch.get_rng_state().tolist())
    return roots
