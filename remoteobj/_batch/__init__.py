"""Runs in the caller: batches, which split each command among workers and join the results."""
