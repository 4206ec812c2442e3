"""Runs in a worker: its envs, their episodes and their APIs."""
