"""Runs commands on an object, here or in a worker. Knows nothing of episodes or rewards."""
