"""Workers as local processes.

    caller ── control socket ── supervisor ── forks ──> worker, worker, ...
       └────────────── two pipes for each worker ─────────────┘

The supervisor is a clean interpreter that runs none of the user's objects. So it is safe to fork,
and always free to report a worker's end and to clean up after a caller that was killed.
"""
