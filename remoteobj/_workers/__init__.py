"""The caller's end of its workers: sending commands, waiting for replies, and surviving failures.

Proxies, pools and batches are all built on four classes:

    WorkerGroup ── has several ──> Worker ── has one at a time ──> Connection ── answers ──> Call

- A `Call` is one command and its outcome.
- A `Connection` leads to one process. It sends calls, and matches the replies to them.
- A `Worker` outlives its processes. After a crash or a restart it gets a new connection.
- A `WorkerGroup` starts and ends the workers of one proxy, pool or batch.

There is no background thread. A thread or task that waits for a call *polls* the call's worker,
which reads everybody's replies and enforces the time limits. So nothing happens while nobody polls,
and Ctrl-C can arrive in any of this code: read docs/ctrl-c.md before you change it.

The life of a call
------------------

1. A proxy makes a `Call`, and gives it to `Worker.submit`.
2. `RemoteConnection.send` pickles the command, gives it an id, and appends the call to `pending`.
3. `wait.block` or `aio.block` sleeps until the pipe is readable or a deadline has come, and then
   calls `Worker.poll`.
4. `RemoteConnection._deliver` finishes the call with its reply. If no reply comes in time,
   `time_limits.py` takes over. If the process dies, the call fails with an error from `losses.py`.

The files
---------

Each file imports only from those above it in this list.

    backend.py      the interface that a backend implements
    options.py      checking the limits that a user has chosen
    settings.py     the commands that are repeated for a new object
    call.py         a call's states, and the logging of errors that nobody collects
    hooks.py        how logs and loans plug in
    connection.py   what all connections share, and the connection to an object in this process
    time_limits.py  `timeout` and `soft_timeout`
    shutdown.py     closing one process in bounded time
    losses.py       the errors for calls whose process has ended
    remote.py       the connection to another process
    worker.py       `Worker`, its queue and its replacement; how a pool plugs in
    questions.py    which waiter answers a question that a worker has asked
    wait.py         waiting by blocking, and `Operation`
    aio.py          waiting on an asyncio loop
    group.py        `WorkerGroup`
    closing.py      what a user's `close()` promises
"""
