"""The places where workers can run: local processes (`posix/` and `windows/`), and Ray actors.

A backend starts workers, carries packets to and from them, and ends them. It knows nothing of the
commands in those packets. `_workers/backend.py` has the interface that each backend implements.
"""
