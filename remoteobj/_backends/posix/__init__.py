"""Workers as local processes, on Linux and macOS.

    caller ── control socket ── supervisor ── forks ──> worker, worker, ...
       └────────────── two pipes for each worker ─────────────┘

The workers of one proxy, pool or batch are a *group*, and each group has a *supervisor*. That
process runs none of the user's objects. So it is safe to fork, and is always free to report a
worker's end and to clean up after a caller that was killed.

- In the caller, `launcher.py` holds what the group shares, `supervisor_handle.py` talks to the
  supervisor, and `transport.py` is the link to one worker.
- The supervisor begins in `fresh_start.py` or `fork_start.py`, and then runs `supervisor.py`.
- A worker runs `child.py`.
- `control.py` defines the messages to the supervisor, and `transfer_file.py` its answers.

A worker has two numbers within its group. Its *index* says which part of the group's shared files
is its own, and is given to another worker after it has ended. Its *serial* number is never reused,
so a late message about a dead worker cannot affect the next worker with that index.
"""
