"""Runs beside a batch's envs, in a worker or in the caller: shards, episodes and dialects.

Begin with `shard.py`, which takes the batch's commands, and `runner.py`, which has one env.
"""
