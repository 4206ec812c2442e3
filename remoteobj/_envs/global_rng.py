"""Gives each env global random streams of its own, as if it had a process to itself.

Before an env runs, its states are copied into `random` and `numpy.random`, and the states that were
there are copied out to their owner. So each state is in exactly one place, and no number is drawn
twice, even if Ctrl-C or another thread comes in between.

torch's stream can only be swapped through its methods, which is too slow for every step of a cheap
env. It is swapped for an env's resets and first steps, and always once the env has used it.
"""

from __future__ import annotations

import operator
import random
import threading
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from remoteobj._step.seeds import seed_global_streams
from remoteobj._wire.modules import after_import, imported
from remoteobj._wire.random_streams import (
    PYTHON_STREAM,
    NumpyMemory,
    Seeds,
    derive_seed,
    numpy_memory,
    numpy_stream,
    python_memory,
)
from remoteobj._wire.system import after_fork

T = TypeVar("T")

_FIRST_STEPS = 32
_call = operator.methodcaller("__call__")


class Streams:
    """One env's streams, or the process's own. The fields are stale while they are loaded."""

    __slots__ = (
        "gaussian",
        "numpy",
        "python",
        "python_attributes",
        "steps_with_torch",
        "thread",
        "torch",
        "torch_seed",
    )

    def __init__(self, python_bytes: int, memory: NumpyMemory) -> None:
        self.python = memoryview(bytearray(python_bytes))
        self.python_attributes: dict[str, Any] = {}  # A normal number may be waiting there.
        self.numpy = memoryview(bytearray(memory.twister))
        self.gaussian = memoryview(bytearray(memory.gaussian))
        self.torch: Any = None  # Until it has a state, `torch_seed` gives one.
        self.torch_seed: int | None = None
        self.steps_with_torch: float = 0  # How many more steps get torch's stream too.
        self.thread: list[int] | None = None  # For an env, holds the id of the thread that runs it.


class _Switchboard:
    """Knows whose streams are loaded. A process has one."""

    def __init__(self) -> None:
        self._python = python_memory()
        self._set_aside: Any = None  # The program's own bit generator, if that is of another kind.
        self._use_numpy(numpy_memory() or self._set_bit_generator_aside())
        self.own = self.loaded = self._with_torch = self.new_streams()
        self.has_torch = False
        after_import("torch", self._note_torch)
        after_fork(lambda: self._lock._at_fork_reinit())  # Whoever held it is not in the fork.

    def new_streams(self) -> Streams:
        return Streams(len(self._python), self._memory)

    def _use_numpy(self, memory: NumpyMemory) -> None:
        self._memory = memory
        self._numpy = memory.twister
        self._gaussian = memory.gaussian
        self._lock = memory.bit_generator.lock

    def _set_bit_generator_aside(self) -> NumpyMemory:
        self._set_aside = np.random.get_bit_generator()
        np.random.set_bit_generator(np.random.MT19937(0))
        memory = numpy_memory()
        assert memory is not None
        return memory

    def follow_bit_generator(self) -> None:
        """The program may have called `numpy.random.set_bit_generator` since the last command."""
        if numpy_stream()._bit_generator is not self._memory.bit_generator:
            self._use_numpy(numpy_memory() or self._set_bit_generator_aside())

    def restore_bit_generator(self) -> None:
        if self._set_aside is not None and self.loaded is self.own:
            np.random.set_bit_generator(self._set_aside)
            self._set_aside = None

    def load(self, new: Streams) -> None:
        """This is the hot path. It takes under a microsecond."""
        # NumPy fills a large array without the GIL, but under this lock. No function is called
        # inside, so neither Ctrl-C nor another thread can come between the lines.
        with self._lock:
            old = self.loaded
            old.python[:] = self._python
            old.python_attributes = PYTHON_STREAM.__dict__
            old.numpy[:] = self._numpy
            old.gaussian[:] = self._gaussian
            self._python[:] = new.python
            PYTHON_STREAM.__dict__ = new.python_attributes
            self._numpy[:] = new.numpy
            self._gaussian[:] = new.gaussian
            self.loaded = new
        if self.has_torch and (new.steps_with_torch or self._with_torch is not self.own):
            self.load_torch(new if new.steps_with_torch else self.own)

    def load_torch(self, new: Streams) -> None:
        old = self._with_torch
        if not self.has_torch or new is old:
            return
        generator = imported("torch").default_generator
        if new.torch is None:  # Not `torch.manual_seed`, which would seed the GPUs too.
            new.torch = type(generator)().manual_seed(new.torch_seed).get_state()
        before = old.torch
        calls = generator.get_state, partial(generator.set_state, new.torch)
        # Both calls are made inside one instruction, so that nothing can come between these lines.
        old.torch, _ = map(_call, calls)
        self._with_torch = new
        if old is not self.own and not (before is not None and before.equal(old.torch)):
            old.steps_with_torch = float("inf")

    def seed_torch(self, seed: int) -> None:
        """That of the loaded streams."""
        streams = self.loaded
        streams.torch_seed = seed % 2**64
        streams.torch = None
        streams.steps_with_torch = max(streams.steps_with_torch, _FIRST_STEPS)
        if self.has_torch and self._with_torch is streams:
            generator = imported("torch").default_generator
            streams.torch = generator.manual_seed(streams.torch_seed).get_state()
        self.load_torch(streams)

    def _note_torch(self, torch: Any) -> None:
        self.has_torch = True
        if self.own.torch_seed is not None:  # An env has the process's streams for its own.
            torch.default_generator.manual_seed(self.own.torch_seed)
        self.load_torch(self.loaded)


_switchboard = cache(_Switchboard)


class IsolatedStreams:
    """The streams of one shard's envs. Without `roots`, its one env has the process's own."""

    def __init__(self, roots: Seeds | None, is_alone_in_process: bool) -> None:
        self._board = _switchboard()
        self._roots = roots
        # The only env of a worker keeps its streams loaded, and pays nothing.
        self.must_switch = not is_alone_in_process
        self._thread = [0]

    def create(self, env: int) -> Streams:
        """Make and load an env's streams. Until the env gets a seed, they follow from the roots."""
        board = self._board
        streams = board.new_streams() if self.must_switch else board.own
        if self._roots is None:
            return streams
        seeds = {name: derive_seed(root, env) for name, root in self._roots.items()}
        streams.thread = self._thread if self.must_switch else None
        board.load(streams)
        random.seed(seeds["random"])
        np.random.seed(divmod(seeds["numpy.random"], 2**32))
        board.seed_torch(seeds.get("torch", seeds["random"]))
        return streams

    def begin(self) -> Streams:
        """Before a command. Return the streams to `end` it with."""
        board = self._board
        board.follow_bit_generator()
        self._thread[0] = thread = threading.get_ident()
        loaded = board.loaded
        # This command may be nested in an env's. Another thread's env is none of its business.
        return loaded if loaded.thread is None or loaded.thread[0] == thread else board.own

    def end(self, outer: Streams) -> None:
        self.switch_to(outer)
        self._board.restore_bit_generator()

    def switch_to(self, streams: Streams) -> None:
        self._board.load(streams)

    def each_with_its_streams(self, steps: Iterator[tuple[Any, T]]) -> Iterator[tuple[Any, T]]:
        """For the loop of a step: before each runner and its action, load that env's streams."""
        load = self._board.load
        for step in steps:
            streams = step[0].streams
            load(streams)
            if streams.steps_with_torch:
                streams.steps_with_torch -= 1
            yield step

    def include_torch(self) -> None:
        """For the rest of the running env's turn, as in a reset."""
        self._board.load_torch(self._board.loaded)

    def seed(self, seed: int) -> None:
        """The streams of the env that is running."""
        seed_global_streams(seed, 0)
        self._board.seed_torch(int(seed))
