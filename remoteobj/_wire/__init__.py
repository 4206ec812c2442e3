"""Moves values between processes. Knows nothing of objects or commands."""
