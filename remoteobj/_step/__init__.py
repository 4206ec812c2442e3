"""Runs in the caller and in workers: a step's results, and the shared table that carries them."""
