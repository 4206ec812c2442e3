"""Runs in a worker: its one object, and the commands that reach it."""
