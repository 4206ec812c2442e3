"""A drop-in for `gymnasium.vector.AsyncVectorEnv`, and a single env that runs in a worker."""

from remoteobj.compat._gymnasium.child_env import ChildEnv
from remoteobj.compat._gymnasium.vector_env import AsyncVectorEnv

__all__ = ["AsyncVectorEnv", "ChildEnv"]
