"""Reducers for values whose usual pickles one version of a library cannot take from another.

Each such value is reduced to a call of a public constructor, which every version has. A function
whose name ends in `_reducers` is given a library's module, and returns a reducer for each such
class in it. `foreign.py` decides when they are used.

Reading a generator's seeds or a space's generator takes private attributes of NumPy and Gymnasium.
`tests/wire/test_private_parts.py` fails when one of them moves.
"""

from __future__ import annotations

import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

Reducers = dict[type, Callable[[Any], Any]]

# For each class of space, its constructor's arguments and the attributes that hold them.
_SPACE_ARGUMENTS = {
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
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


# Gym and Gymnasium


def space_reducers(spaces: Any) -> Reducers:
    """For the standard spaces. A subclass may mean something else, so it is left as it is."""
    names = [name for name in _SPACE_ARGUMENTS if hasattr(spaces, name)]
    return {getattr(spaces, name): _reduce_space for name in names}


def _reduce_space(space: Any) -> Any:
    class_name = type(space).__name__
    library = type(space).__module__.partition(".")[0]
    arguments = {}
    for argument, attribute in _SPACE_ARGUMENTS[class_name].items():
        if hasattr(space, attribute):
            arguments[argument] = getattr(space, attribute)
    if class_name == "Dict":  # The keys of a plain dict would be sorted.
        arguments["spaces"] = OrderedDict(space.spaces)
    elif class_name == "Discrete" and space.dtype == "int64":  # Older versions take no dtype.
        del arguments["dtype"]
    generator = getattr(space, "_np_random", None) if library == "gymnasium" else None
    return _make_space, (class_name, arguments, generator, library, sys.prefix)


def _make_space(
    class_name: str, arguments: dict[str, Any], generator: Any, library: str, senders_prefix: str
) -> Any:
    if senders_prefix != sys.prefix:  # Outside its own environment, Gym's space is Gymnasium's.
        library = "gymnasium"
    spaces = importlib.import_module(f"{library}.spaces")
    space = getattr(spaces, class_name)(**arguments)
    space._np_random = generator
    return space


def frame_stack_reducers(frame_stack: Any) -> Reducers:
    """For the observations of the old `FrameStack` wrapper, which arrive as arrays."""
    return {frame_stack.LazyFrames: _reduce_lazy_frames}


def _reduce_lazy_frames(frames: Any) -> Any:
    numpy = sys.modules["numpy"]
    return numpy.asarray, (numpy.asarray(frames),)


# NumPy


def dtype_reducers(numpy: Any) -> Reducers:
    """For structured dtypes. NumPy 1 and 2 disagree on the flag that says that one is aligned."""
    structured = type(numpy.dtype("V1"))
    return {structured: _reduce_structured_dtype}


def _reduce_structured_dtype(dtype: Any) -> Any:
    if not (dtype.isalignedstruct and dtype.names):
        return dtype.__reduce__()
    fields = [dtype.fields[name] for name in dtype.names]
    description = {
        "names": dtype.names,
        "formats": tuple(field[0] for field in fields),
        "offsets": tuple(field[1] for field in fields),
        "itemsize": dtype.itemsize,
    }
    is_aligned = True
    return sys.modules["numpy"].dtype, (description, is_aligned)


def generator_reducers(random: Any) -> Reducers:
    """For the random generators in `numpy.random`."""
    reducers: Reducers = {getattr(random, name): _reduce_bit_generator for name in _BIT_GENERATORS}
    reducers[random.Generator] = _reduce_generator
    reducers[random.RandomState] = _reduce_random_state
    return reducers


def _reduce_generator(generator: Any) -> Any:
    return _make_random_object, ("Generator", generator.bit_generator)


def _reduce_random_state(generator: Any) -> Any:
    arguments = ("RandomState", generator._bit_generator)
    return _make_random_object, arguments, generator.get_state(legacy=False)


def _reduce_bit_generator(bit_generator: Any) -> Any:
    seeds = getattr(bit_generator._seed_seq, "state", {})
    return _make_bit_generator, (bit_generator.state, seeds)


def _make_bit_generator(state: dict[str, Any], seeds: dict[str, Any]) -> Any:
    seed_sequence = _make_random_object("SeedSequence", **seeds)
    bit_generator = _make_random_object(state["bit_generator"], seed_sequence)
    bit_generator.state = state
    return bit_generator


def _make_random_object(class_name: str, *args: Any, **kwargs: Any) -> Any:
    cls = getattr(importlib.import_module("numpy.random"), class_name)
    return cls(*args, **kwargs)
