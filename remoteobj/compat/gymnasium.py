"""A drop-in for `gymnasium.vector.AsyncVectorEnv`, and a single isolated env."""

from remoteobj.compat._gymnasium.child_env import ChildEnv
from remoteobj.compat._gymnasium.vector_env import AsyncVectorEnv

__all__ = ["AsyncVectorEnv", "ChildEnv"]
