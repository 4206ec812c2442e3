"""Gives each env global random streams of its own, as if it had a process to itself.

Before an env runs, its states are copied into `random` and `numpy.random`, and the states that were
there are copied out to their owner. So each state is in exactly one place, and no number is drawn
twice, even if Ctrl-C or another thread comes in between.

torch's stream can only be swapped through its methods, which is too slow for every step of a cheap
env. It is swapped for an env's resets and first steps, and always once the env has used it.
"""

from __future__ import annotations

import math
import operator
import random
import threading
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.random import mtrand

from remoteobj._step.loop import load_streams
from remoteobj._step.seeds import seed_global_streams
from remoteobj._system.modules import after_import
from remoteobj._system.processes import after_fork
from remoteobj._system.random_streams import (
    PYTHON_STREAM,
    NumpyMemory,
    numpy_memory,
    numpy_stream,
    python_memory,
    torch_memory,
)
from remoteobj._system.root_seeds import Seeds, derive_seed

_FIRST_STEPS = 32
_NO_IMAGE = bytearray()
_call = operator.methodcaller("__call__")


class Streams:
    """One env's streams, or the process's own. The fields are stale while they are loaded."""

    __slots__ = (
        "python_attributes",
        "saved",
        "steps_with_torch",
        "thread",
        "torch",
        "torch_image",
        "torch_seed",
    )

    def __init__(self, views: tuple[memoryview, ...]) -> None:
        self.saved = memoryview(bytearray(b"".join(views)))
        self.python_attributes: dict[str, Any] = {}  # A normal number may be waiting there.
        self.torch: Any = None  # Until it has a state, `torch_seed` gives one.
        self.torch_seed: int | None = None
        self.torch_image = bytearray()  # Its memory as it was loaded, to tell if it was used.
        self.steps_with_torch: float = 0  # How many more steps get torch's stream too.
        self.thread: list[int] | None = None  # For an env, holds the id of the thread that runs it.


class _Switchboard:
    """Knows whose streams are loaded. A process has one. See `load_streams` for its fields."""

    def __init__(self) -> None:
        self.python_stream = PYTHON_STREAM
        self._numpy_stream = numpy_stream()
        self._set_aside: Any = None  # The program's own bit generator, if that is of another kind.
        self._use_numpy(numpy_memory() or self._set_bit_generator_aside())
        self.own = self.loaded = self.with_torch = Streams(self.views)
        self._torch_generator: Any = None  # Once torch is imported.
        after_import("torch", self._note_torch)
        after_fork(lambda: self.lock._at_fork_reinit())  # Whoever held it is not in the fork.

    def _use_numpy(self, memory: NumpyMemory) -> None:
        self._bit_generator = memory.bit_generator
        self.lock = memory.bit_generator.lock
        self.views = python_memory(), memory.twister, memory.gaussian

    def _set_bit_generator_aside(self) -> NumpyMemory:
        self._set_aside = mtrand.get_bit_generator()
        mtrand.set_bit_generator(np.random.MT19937(0))
        memory = numpy_memory()
        assert memory is not None
        return memory

    def follow_bit_generator(self) -> None:
        """The program may have called `numpy.random.set_bit_generator` since the last command."""
        if self._numpy_stream._bit_generator is not self._bit_generator:
            self._use_numpy(numpy_memory() or self._set_bit_generator_aside())

    def restore_bit_generator(self) -> None:
        if self._set_aside is not None and self.loaded is self.own:
            mtrand.set_bit_generator(self._set_aside)
            self._set_aside = None

    def load(self, new: Streams) -> None:
        load_streams(self, new)
        if new.steps_with_torch or self.with_torch is not self.own:
            self.load_torch(new if new.steps_with_torch else self.own)

    def load_for_step(self, new: Streams) -> None:
        self.load(new)
        if new.steps_with_torch:
            new.steps_with_torch -= 1

    def load_torch(self, new: Streams) -> None:
        old = self.with_torch
        generator = self._torch_generator
        if generator is None or new is old:
            return
        if new.torch is None:  # Not `torch.manual_seed`, which would seed the GPUs too.
            new.torch = type(generator)().manual_seed(new.torch_seed).get_state()
        if old.torch_image == self._torch_memory:  # It was not used, so it need not be saved.
            # Ctrl-C: no call may come between the comparison and `set_state`. Without its image,
            # `new` only counts as used.
            new.torch_image = _NO_IMAGE
            self.with_torch = new
            generator.set_state(new.torch)
            new.torch_image = self._copy_torch_memory()
            return
        load = partial(generator.set_state, new.torch)
        # Calls inside `map` are a single instruction, so nothing can come between these lines.
        calls = generator.get_state, load, self._copy_torch_memory
        old.torch, _, new.torch_image = map(_call, calls)
        self.with_torch = new
        if old is not self.own:
            old.steps_with_torch = math.inf

    def seed_torch(self, seed: int) -> None:
        """That of the loaded streams."""
        streams = self.loaded
        streams.torch_seed = seed % 2**64
        streams.steps_with_torch = max(streams.steps_with_torch, _FIRST_STEPS)
        if self._torch_generator is not None and self.with_torch is streams:
            streams.torch = self._torch_generator.manual_seed(streams.torch_seed).get_state()
            streams.torch_image = self._copy_torch_memory()
        else:
            streams.torch = None
            self.load_torch(streams)

    def _note_torch(self, torch: Any) -> None:
        self._torch_memory: Any = torch_memory(torch)
        self._copy_torch_memory = partial(bytearray, self._torch_memory or b"")
        self._torch_generator = torch.default_generator
        if self.own.torch_seed is not None:  # An env has the process's streams for its own.
            self._torch_generator.manual_seed(self.own.torch_seed)
        self.load_torch(self.loaded)


_switchboard = cache(_Switchboard)


class IsolatedStreams:
    """The streams of one shard's envs. Without `roots`, its one env has the process's own."""

    def __init__(self, roots: Seeds | None, is_alone_in_process: bool) -> None:
        self.board = _switchboard()
        self._roots = roots
        # The only env of a worker keeps its streams loaded, and pays nothing.
        self.must_switch = not is_alone_in_process
        self._thread = [0]

    def create(self, env: int) -> Streams:
        """Make and load an env's streams. Until the env gets a seed, they follow from the roots."""
        board = self.board
        streams = Streams(board.views) if self.must_switch else board.own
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
        board = self.board
        board.follow_bit_generator()
        self._thread[0] = thread = threading.get_ident()
        loaded = board.loaded
        # This command may be nested in an env's. Another thread's env is none of its business.
        return loaded if loaded.thread is None or loaded.thread[0] == thread else board.own

    def end(self, outer: Streams) -> None:
        self.board.load(outer)
        self.board.restore_bit_generator()

    def switch_to(self, streams: Streams) -> None:
        self.board.load(streams)

    def include_torch(self) -> None:
        """For the rest of the running env's turn, as in a reset."""
        self.board.load_torch(self.board.loaded)

    def seed(self, seed: int) -> None:
        """The streams of the env that is running."""
        seed_global_streams(seed, 0)
        self.board.seed_torch(int(seed))
