"""Derives seeds from the program's global random streams, without drawing from them.

A program that seeds `random`, NumPy or torch expects its envs and workers to be repeatable too. So
their seeds are derived from *root seeds*, which follow from the present states of those streams.
Drawing a seed instead would change the numbers that the program itself gets afterwards.
"""

from __future__ import annotations

import math
import pickle
import random
import struct
from typing import Any

from remoteobj._system.locks import new_reentrant_lock
from remoteobj._system.modules import imported
from remoteobj._system.processes import after_fork
from remoteobj._system.random_streams import (
    GAUSSIAN,
    PYTHON_STREAM,
    numpy_gaussian_memory,
    numpy_stream,
)

Seeds = dict[str, int]  # By the name of the module that has the stream.

_SEED_BITS = 63
_NEGATIVE_ZERO = struct.pack("d", -0.0)


def derive_seed(*inputs: Any) -> int:
    """A seed that depends only on `inputs`, which must be picklable."""
    return random.Random(pickle.dumps(inputs)).getrandbits(_SEED_BITS)


class _RequestCounter:
    """Counts the requests for root seeds since each stream was last seeded.

    Two batches in a row need different seeds, but a program that seeds its streams again needs the
    same seeds again. The streams' states are equal in both cases. So each request leaves a *trace*
    in the stream: a change that affects no draw and no saved state, and that seeding wipes out. If
    the trace is gone, the count starts again from 0.
    """

    def __init__(self) -> None:
        self._python_count = 0
        self._numpy_count = 0
        self._waiting_gaussian: float | None = None  # That of `random`, at the last request.

    def count_for_python(self) -> int:
        """Count a request for the `random` module, and return its number.

        Seeding assigns the generator's `gauss_next`, which holds a waiting normal number. So the
        trace is that the attribute has been moved from the generator to its class.
        """
        attributes = vars(PYTHON_STREAM)
        waiting = attributes.get("gauss_next")
        if waiting is None:
            has_trace = "gauss_next" not in attributes
            random.Random.gauss_next = None  # type: ignore[attr-defined]
            attributes.pop("gauss_next", None)
        else:  # The number is still needed, so its identity serves as the trace.
            has_trace = waiting is self._waiting_gaussian
        self._waiting_gaussian = waiting
        if has_trace:
            self._python_count += 1
        else:
            self._python_count = 0
        return self._python_count

    def count_for_numpy(self) -> int:
        """Count a request for `numpy.random`, and return its number.

        Seeding sets the unused place for a waiting normal number to 0.0. The trace is -0.0 there.
        """
        memory = numpy_gaussian_memory()
        is_waiting, number = GAUSSIAN.unpack(memory)
        if is_waiting:  # There is no room for a trace.
            return self._python_count
        has_trace = math.copysign(1, number) < 0
        memory[-len(_NEGATIVE_ZERO) :] = _NEGATIVE_ZERO
        if has_trace:
            self._numpy_count += 1
        else:
            self._numpy_count = 0
        return self._numpy_count


_requests = _RequestCounter()
# Without this, two threads that build batches at once could get equal counts, and so equal seeds.
_lock: Any = new_reentrant_lock()
after_fork(lambda: _lock._at_fork_reinit())  # Whoever held it is not in the fork.


def new_root_seeds() -> Seeds:
    """A new root seed for each global stream whose module the program has imported."""
    with _lock:
        return _derive_root_seeds()


def _derive_root_seeds() -> Seeds:
    python_count = _requests.count_for_python()
    roots = {"random": derive_seed(python_count, random.getstate())}
    if imported("numpy.random"):
        state = numpy_stream().get_state(legacy=False)
        if not state["has_gauss"]:
            state["gauss"] = None  # The seed must not depend on the trace.
        numpy_count = _requests.count_for_numpy()
        roots["numpy.random"] = derive_seed(numpy_count, state)
    torch = imported("torch")
    if torch:  # Its stream has no room for a trace, so it goes by Python's count.
        roots["torch"] = derive_seed(python_count, torch.get_rng_state().tolist())
    return roots
