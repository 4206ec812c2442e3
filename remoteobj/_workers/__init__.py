"""Runs in the caller: workers, the calls that they answer, and waiting for those."""
