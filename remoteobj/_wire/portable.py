"""Values whose own pickles one version of a library cannot take from another.

Each is reduced to a recipe that every version can follow. The functions that end in `_of` are given
a module, and return a reducer for each such class of it.
"""

from __future__ import annotations

import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

Reducers = dict[type, Callable[[Any], Any]]

# For each kind of space, its arguments and the attributes that hold them.
_SPACES = {
    "Box": {"low": "low", "high": "high", "shape": "shape", "dtype": "dtype"},
    "Discrete": {"n": "n", "start": "start", "dtype": "dtype"},
    "MultiBinary": {"n": "n"},
    "MultiDiscrete": {"nvec": "nvec", "start": "start", "dtype": "dtype"},
    "Tuple": {"spaces": "spaces"},
    "Dict": {"spaces": "spaces"},
    "Sequence": {"space": "feature_space", "stack": "stack"},
    "Graph": {"node_space": "node_space", "edge_space": "edge_space"},
    "Text": {"max_length": "max_length", "min_length": "min_length", "charset": "characters"},
}


def spaces_of(spaces: Any) -> Reducers:
    """Gym's and Gymnasium's. A subclass may mean something else, so it is left as it is."""
    return {getattr(spaces, kind): _reduce_space for kind in _SPACES if hasattr(spaces, kind)}


def _reduce_space(space: Any) -> Any:
    kind, library = type(space).__name__, type(space).__module__.partition(".")[0]
    arguments = {
        name: getattr(space, own) for name, own in _SPACES[kind].items() if hasattr(space, own)
    }
    if kind == "Dict":  # Or its keys would be sorted.
        arguments["spaces"] = OrderedDict(space.spaces)
    elif kind == "Discrete" and space.dtype == "int64":  # Older ones take no other.
        del arguments["dtype"]
    stream = getattr(space, "_np_random", None) if library == "gymnasium" else None
    return _space, (kind, arguments, stream, library, sys.prefix)


def _space(kind: str, arguments: dict[str, Any], stream: Any, library: str, home: str) -> Any:
    spaces = importlib.import_module(f"{library if home == sys.prefix else 'gymnasium'}.spaces")
    space = getattr(spaces, kind)(**arguments)
    space._np_random = stream
    return space


def frames_of(frame_stack: Any) -> Reducers:
    """What the old `FrameStack` wrapper observes."""
    numpy = sys.modules["numpy"]
    return {frame_stack.LazyFrames: lambda frames: (numpy.asarray, (numpy.asarray(frames),))}


def dtypes_of(numpy: Any) -> Reducers:
    return {type(numpy.dtype("V1")): _reduce_record_type}


def _reduce_record_type(dtype: Any) -> Any:
    """NumPy 1 and 2 disagree on the flag of an aligned one."""
    if not (dtype.isalignedstruct and dtype.names):
        return dtype.__reduce__()
    formats, offsets = zip(*(dtype.fields[name][:2] for name in dtype.names))
    fields = {"names": dtype.names, "formats": formats, "offsets": offsets}
    return sys.modules["numpy"].dtype, (fields | {"itemsize": dtype.itemsize}, True)


def generators_of(random: Any) -> Reducers:
    kinds = random.MT19937, random.PCG64, random.PCG64DXSM, random.Philox, random.SFC64
    return {
        random.Generator: lambda own: (_from_random, ("Generator", own.bit_generator)),
        random.RandomState: lambda own: (
            _from_random,
            ("RandomState", own._bit_generator),
            own.get_state(legacy=False),
        ),
        **dict.fromkeys(kinds, _reduce_bits),
    }


def _reduce_bits(bits: Any) -> Any:
    return _bits, (bits.state, getattr(bits._seed_seq, "state", {}))


def _bits(state: dict[str, Any], seeds: dict[str, Any]) -> Any:
    bits = _from_random(state["bit_generator"], _from_random("SeedSequence", **seeds))
    bits.state = state
    return bits


def _from_random(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(importlib.import_module("numpy.random"), name)(*args, **kwargs)
