"""Gives each env global random streams of its own, as if it had a process to itself.

Many envs draw from `random`, `numpy.random` or torch. If they shared those streams, an env's
episodes would depend on which other envs are in its process.

So before an env runs, its states are *loaded*: copied into `random` and `numpy.random`, while the
states that were there are copied out to their owner. Each state is thus in exactly one place, and
no number is drawn twice, even if Ctrl-C or another thread comes in between.

torch's stream can only be switched through its methods, which is too slow for every step of a cheap
env. It is switched for an env's resets and first steps, and always once the env has used it.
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
from remoteobj._system.locks import interrupt_safe
from remoteobj._system.modules import after_import
from remoteobj._system.processes import after_fork
from remoteobj._system.random_streams import (
    PYTHON_STREAM,
    numpy_memory,
    numpy_stream,
    python_memory,
    seeded_memory,
    torch_memory,
)
from remoteobj._system.root_seeds import Seeds, derive_seed, new_root_seeds

_FIRST_STEPS = 32  # So many steps after a seed get torch's stream too.
_NO_IMAGE = bytearray()  # It never equals the memory of torch's stream.
_call = operator.methodcaller("__call__")


class Streams:
    """The saved streams of one env, or of the process. They are stale while they are loaded."""

    __slots__ = (
        "python_attributes",
        "saved",
        "steps_with_torch",
        "thread",
        "torch",
        "torch_image",
        "torch_seed",
    )

    def __init__(self, memory: bytes) -> None:
        self.saved = memoryview(bytearray(memory))  # Python's and NumPy's, end to end.
        # The `__dict__` of Python's generator, where a normal number may be waiting.
        self.python_attributes: dict[str, Any] = {}
        self.torch: Any = None  # torch's state. Until there is one, `torch_seed` gives it.
        self.torch_seed: int | None = None
        # The memory of torch's stream just after it was loaded, to tell whether it has been used.
        self.torch_image = _NO_IMAGE
        self.steps_with_torch: float = 0  # How many more steps get torch's stream too.
        # For an env, a list whose one item is the id of the thread that runs its shard's command.
        self.thread: list[int] | None = None


class Switchboard:
    """Switches the global streams from one owner to the next. A process has one switchboard."""

    def __init__(self) -> None:
        # `load_streams` and `step_rows` read the public fields, in C too.
        self.python_stream = PYTHON_STREAM
        self._numpy_stream = numpy_stream()
        # The program's own bit generator, while an MT19937 stands in for it.
        self._displaced_generator: Any = None
        self._find_numpy_memory()
        self.own = Streams(b"".join(self.views))  # The streams of the process itself.
        self.loaded = self.own  # Whose states are in `random` and `numpy.random`.
        self.with_torch = self.own  # Whose state is in torch's generator.
        self._torch_generator: Any = None  # Until torch is imported.
        after_import("torch", self._on_torch_import)
        after_fork(lambda: self.lock._at_fork_reinit())  # Whoever held it is not in the fork.

    def load(self, new: Streams) -> None:
        """Load the streams `new`. torch's is among them if their next step would get it."""
        load_streams(self, new)
        if new.steps_with_torch:
            self.load_torch(new)
        elif self.with_torch is not self.own:
            self.load_torch(self.own)

    def load_for_step(self, new: Streams) -> None:
        self.load(new)
        if new.steps_with_torch:
            new.steps_with_torch -= 1

    def load_torch(self, new: Streams) -> None:
        """Load torch's stream alone, and find out whether its last owner has used it."""
        old = self.with_torch
        generator = self._torch_generator
        if generator is None or new is old:
            return
        if new.torch is None:  # Not by `torch.manual_seed`, which would seed the GPUs too.
            new.torch = type(generator)().manual_seed(new.torch_seed).get_state()
        if old.torch_image == self._torch_memory:  # It was not used, so it need not be saved.
            # Ctrl-C: no call may come between the comparison and `set_state`. If the image is not
            # taken after that, `new` only counts as used.
            new.torch_image = _NO_IMAGE
            self.with_torch = new
            generator.set_state(new.torch)
            new.torch_image = self._copy_torch_memory()
            return
        load = partial(generator.set_state, new.torch)
        # Ctrl-C: calls inside `map` are one instruction, so nothing can come between saving the old
        # state, loading the new one, and recording whose it is.
        calls = generator.get_state, load, self._copy_torch_memory
        old.torch, _, new.torch_image = map(_call, calls)
        self.with_torch = new
        if old is not self.own:
            old.steps_with_torch = math.inf

    def seed_torch(self, seed: int) -> None:
        """Seed the torch stream of the streams that are loaded, and load that too."""
        streams = self.loaded
        streams.torch_seed = seed % 2**64
        streams.steps_with_torch = max(streams.steps_with_torch, _FIRST_STEPS)
        if self._torch_generator is not None and self.with_torch is streams:
            streams.torch = self._torch_generator.manual_seed(streams.torch_seed).get_state()
            streams.torch_image = self._copy_torch_memory()
        else:
            streams.torch = None
            self.load_torch(streams)

    def follow_bit_generator(self) -> None:
        """The program may have called `numpy.random.set_bit_generator` since the last command."""
        if self._numpy_stream._bit_generator is not self._bit_generator:
            self._find_numpy_memory()

    def restore_bit_generator(self) -> None:
        """Once no env is running, give the program its own bit generator back."""
        if self._displaced_generator is not None and self.loaded is self.own:
            mtrand.set_bit_generator(self._displaced_generator)
            self._displaced_generator = None

    def _find_numpy_memory(self) -> None:
        """Only an MT19937 can be copied, so one stands in for a bit generator of another kind."""
        memory = numpy_memory()
        if memory is None:
            self._displaced_generator = mtrand.get_bit_generator()
            mtrand.set_bit_generator(np.random.MT19937(0))
            memory = numpy_memory()
            assert memory is not None
        self.views = python_memory(), memory.twister, memory.gaussian  # The live streams' memory.
        self.lock = interrupt_safe(memory.bit_generator.lock)
        # Ctrl-C: this comes last, so that the next command repeats the work if it was cut short.
        self._bit_generator = memory.bit_generator

    def _on_torch_import(self, torch: Any) -> None:
        # If this is `None`, the stream always counts as used.
        self._torch_memory: Any = torch_memory(torch)
        self._copy_torch_memory = partial(bytearray, self._torch_memory or b"")
        self._torch_generator = torch.default_generator
        if self.own.torch_seed is not None:  # An env has the process's streams for its own.
            self._torch_generator.manual_seed(self.own.torch_seed)
        self.load_torch(self.loaded)


_process_switchboard = cache(Switchboard)


class IsolatedStreams:
    """The streams of one shard's envs.

    Args:
        roots: The seeds from which each env's streams begin. With `None`, they follow from the
            process's streams as those are now.
        is_alone: Whether the shard has one env, and a worker to itself. That env takes the
            process's streams for its own, and so they need never be switched.
    """

    def __init__(self, roots: Seeds | None, is_alone: bool) -> None:
        if roots is None and not is_alone:
            roots = new_root_seeds()
        self.switchboard = _process_switchboard()
        self.must_switch = not is_alone
        self._roots = roots
        self._thread = [0]  # All the envs' `Streams` share this list, so one store updates them.

    def create(self, env: int) -> Streams:
        """Make and load an env's streams. Until the env gets a seed, they follow from the roots."""
        switchboard = self.switchboard
        if self._roots is None:
            return switchboard.own
        seeds = {name: derive_seed(root, env) for name, root in self._roots.items()}
        numpy_seed = divmod(seeds["numpy.random"], 2**32)  # NumPy takes 32-bit words.
        if self.must_switch:
            # Seeded before they are loaded, or another thread's batch could load its own streams
            # in between, and those would get these seeds.
            streams = Streams(seeded_memory(seeds["random"], numpy_seed))
            streams.python_attributes = {"gauss_next": None}  # As `random.seed` leaves it.
            streams.thread = self._thread
            switchboard.load(streams)
        else:
            streams = switchboard.own
            switchboard.load(streams)
            random.seed(seeds["random"])
            np.random.seed(numpy_seed)
        switchboard.seed_torch(seeds.get("torch", seeds["random"]))
        return streams

    def begin(self) -> Streams:
        """Call this before a command. It returns the streams to `end` the command with."""
        switchboard = self.switchboard
        switchboard.follow_bit_generator()
        thread = threading.get_ident()
        self._thread[0] = thread
        loaded = switchboard.loaded
        # An env's code may have sent this command to a batch of its own, and gets its streams back.
        # But if the env is another thread's, it may have finished by then.
        if loaded.thread is None or loaded.thread[0] == thread:
            return loaded
        return switchboard.own

    def end(self, outer: Streams) -> None:
        self.switchboard.load(outer)
        self.switchboard.restore_bit_generator()

    def include_torch(self) -> None:
        """Load the running env's torch stream too, as for a reset, until the next env runs."""
        self.switchboard.load_torch(self.switchboard.loaded)

    def seed(self, seed: int) -> None:
        """Seed the streams of the env that is running."""
        seed_global_streams(seed, 0)
        self.switchboard.seed_torch(int(seed))
