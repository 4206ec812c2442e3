"""Workers as local processes on Windows.

    caller ── two rings in shared memory, and an event each way ── worker, in a Job Object

Each worker is a new interpreter. Its Job Object ends it and its descendants when the caller's
handle closes, however the caller dies, so there is no supervisor. Nor is there a pipe or a socket:
pending I/O on those is cancelled when the thread that began it ends, and any thread may use a
proxy.

A *section* is Windows' name for a block of shared memory. A worker finds its sections and events by
a random name, and Windows lets only the user who created them open them.
"""
