"""A drop-in for `gymnasium.vector.AsyncVectorEnv`, and a single isolated env."""

from remoteobj.compat._child_env import ChildEnv
from remoteobj.compat._vector_env import AsyncVectorEnv

__all__ = ["AsyncVectorEnv", "ChildEnv"]
