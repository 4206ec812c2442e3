"""Old Gym's spaces leave a worker in another environment as recipes for Gymnasium's."""

from __future__ import annotations

import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

# For each kind, the arguments that make it. Both libraries take these.
_ARGUMENTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Box": lambda box: {"low": box.low, "high": box.high, "shape": box.shape, "dtype": box.dtype},
    "Discrete": lambda space: (
        {"n": int(space.n)} | ({"start": int(space.start)} if getattr(space, "start", 0) else {})
    ),
    "MultiBinary": lambda space: {"n": space.n},
    "MultiDiscrete": lambda space: {"nvec": space.nvec, "dtype": space.dtype},
    "Tuple": lambda space: {"spaces": tuple(space.spaces)},
    "Dict": lambda space: {"spaces": OrderedDict(space.spaces)},
    "Sequence": lambda space: {"space": space.feature_space},
    "Graph": lambda space: {"node_space": space.node_space, "edge_space": space.edge_space},
    "Text": lambda space: {
        "max_length": space.max_length,
        "min_length": space.min_length,
        "charset": space.characters,
    },
}


def reducers(spaces: Any) -> dict[type, Callable[[Any], Any]]:
    """For the module `gym.spaces`. A subclass may mean something else, so it is left as it is."""
    return {getattr(spaces, kind): _reduce for kind in _ARGUMENTS if hasattr(spaces, kind)}


def _reduce(space: Any) -> Any:
    kind = type(space).__name__
    return _make, (kind, _ARGUMENTS[kind](space), sys.prefix)


def _make(kind: str, arguments: dict[str, Any], home: str) -> Any:
    spaces = importlib.import_module("gym.spaces" if home == sys.prefix else "gymnasium.spaces")
    return getattr(spaces, kind)(**arguments)
