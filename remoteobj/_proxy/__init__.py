"""Runs in the caller: workers, the calls sent to them, and waiting for those."""
