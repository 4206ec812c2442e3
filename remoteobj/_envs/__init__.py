"""The part of a batch that runs beside its envs, in a worker or in the caller's own process.

Begin with `shard.py`, which takes the batch's commands, and `runner.py`, which has one env.
"""
