"""Copies a running worker by forking it, for snapshots and clones. Linux only.

Most envs cannot be pickled, because their state is in a C library or an interpreter. A fork copies
all of that memory exactly, and cheaply. But a fork *shares* its parent's files, sockets and shared
memory, and *loses* its other threads and its timers. So most of this folder deals with those
*resources*. For each kind, the copy gets one of its own, or else the worker refuses to be copied,
with an error that gives the remedy.

The worker that forks is the *source*, and the new worker is the *copy*. A copy begins *paused*:
what was stopped for the fork has not been started again. A *snapshot* is a copy that stays paused,
and is only there to be the source of further copies.

Taking a snapshot
-----------------

1. In the caller, `_batch/snapshots.py` passes a `CopyOrder` for each env to `copy_workers`
   (`orders.py`). That makes a `Worker` with pipes but no process, tells the supervisor to expect
   the process, and sends the source a "copy" command.
2. In the source, the `Copier` (`forking.py`) has each resource `pause`, `check` and `prepare`. The
   user's `before` hooks run first. If a check refuses, nothing is forked.
3. The source forks twice, and the process in between exits. The supervisor adopts orphans, so the
   copy becomes its child, like any worker.
4. In the copy, each resource runs `set_up_copy`, which replaces what is shared with the source. The
   copy then gets its pipes from the supervisor, and waits for commands: see
   `_backends/posix/child.py`, and `Supervisor._adopt_copy`.
5. The source has each resource `resume_source`, and replies with the copy's pid. The caller keeps
   the new `Worker` in a `Snapshot`, together with what the batch knew about the env.

Restoring a snapshot
--------------------

1. `copy_workers` runs again, with the snapshot as the source. The snapshot is still paused, so it
   skips `pause`, `check` and `resume_source`. It is unchanged, and can be restored again.
2. Once all the new copies exist, the caller sends each a "resume" command. Each resource runs
   `resume_copy`, and the user's `after_in_copy` hooks run last. If anything has failed so far, the
   new copies are ended, and the batch is as it was.
3. Each env's `Worker` swaps its process for the new copy, and the former process is closed.

`ChildProxy.clone` makes one copy of a running worker, and resumes that copy at once.

Closing
-------

Copies share whatever the object keeps outside its process, such as files with names. So only the
last copy to end closes the object and runs the exit hooks (`family.py`). The other copies have each
resource `finish`, and exit without running finalizers.

Adding a kind of resource
-------------------------

1. Subclass `Resource`, and override the steps that you need. `resources.py` describes each step.
   For examples, see `Children`, which only refuses, and `Timers`, which carries state over. Both
   are in `process_state.py`.
2. Add an instance to the list in `Copier.__init__`. Its comments say where the order matters.
3. In `tests/copying`, test that a copy and its source are independent, or that the copy is refused
   and the error's remedy works. If users can notice the change, update the manual's page on
   snapshots.

The files
---------

    orders.py             the caller's side
    forking.py            the worker's side, with the list of resources
    resources.py          the steps of a `Resource`, and how to refuse
    ownership.py          which of the open files are the object's
    family.py             which copy is the last
    copy_hooks.py         the public `register_at_copy`

    hooks.py              resource: the user's hooks
    process_state.py      resources: the host, `random`, child processes, sockets and timers
    threads.py            resource: other threads, which `native_threads.py` identifies
    sdl.py                resource: what pygame starts
    disk_files.py         resource: the buffers, positions and locks of open files
    named_files.py        resource: files with names, which copies would corrupt
    nameless.py           resource: deleted files and shared memory
    temporary_folders.py  resource: each `tempfile.TemporaryDirectory`
    workdir.py            resource: the private working folder

    folders.py            where the working folders of `ProcessBackend(workdir=...)` are
    templates.py          filling a new working folder from the user's template
    mounts.py             showing a copy its own folder at its source's path
    file_copies.py        copying files and folders exactly
"""
