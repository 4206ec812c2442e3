"""Thin wrappers of what the operating system and the Python runtime offer."""
