"""Runs in the caller and in workers: the forms in which results pass between them. No I/O."""
