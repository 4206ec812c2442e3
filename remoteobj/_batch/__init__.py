"""The caller's side of a batch: it splits each command among workers, and joins their results.

A *shard* is the envs of one worker. Its other side, which runs with the envs, is in `_envs`. The
data that passes between the two is defined in `_step`.

The modules
-----------

What users hold:

    batches.py        `AsyncBatch` and `SyncBatch`, and the checks of their options
    interface.py      `Batch`, which has the public methods, and `View`
    handles.py        `batch.envs[i]`
    results.py        `Reset` and `Step`
    snapshots.py      `Snapshot`, with taking and restoring it
    stats.py          `Stats`
    drop_in.py        what `compat` needs beyond the public methods

Running a command:

    arguments.py      checks of the methods' arguments; `actions.py` has those for a step
    selection.py      which envs a command is for, grouped by shard
    scheduler.py      builds the batch, and runs every command but steps
    gathering.py      waits for the shards' calls, and raises their errors
    shard_proxy.py    calls one shard, takes in its answers, and sets up its next process
    journal.py        what is remembered of an env for rebuilding it

Stepping:

    stepper.py        a step, either in lockstep or by message
    lockstep.py       the fast way: the whole batch at once, through shared memory
    pending.py        a step that is under way, and the slot for its observations
    first_ready.py    `send` and `recv`
    in_flight.py      the steps that were sent and not yet received
    advice.py         notices a batch that is slower than it could be

Reading results:

    latest.py         each env's latest result
    reader.py         makes a `Reset` or a `Step` from `Rows`
    observations.py   collates observations; `agents.py` and `rewards.py` do the rarer kinds
    buffers.py        allocates the shared memory for observations
    env_warnings.py   the warnings about odd envs

An ordinary step
----------------

`Stepper.step` calls `Lockstep.begin`, `wait` and `end`. These write the actions to the table, wake
the workers, and copy out the rows that the workers have written. `Reader.make_step` turns the rows
into a `Step`. No message is sent.

A step that meets a crash
-------------------------

Suppose that a worker dies during a step, in a batch with `on_crash="restart"`.

1. The dead worker never writes its ack to the table, so `Lockstep.wait` gives up, after 50 ms at
   most. `Lockstep.end` finds the step unfinished, and makes it *fall back* to messages: each shard
   is sent a `collect` call. A step by message, such as a view's, has calls from the start.
2. `gather` waits for those calls. The living workers answer with their rows, and
   `ShardProxy.take_answer` records them. `RemoteConnection.poll` finds the dead worker's process
   gone, and makes its call LOST. The same happens to a worker that hangs, once it is killed for its
   `timeout`.
3. `gather` passes the lost call to `ShardProxy.recover`, which calls `Worker.restart_if_lost`. That
   queues a `Replacement`.
4. `Worker._take_over` has `ShardProxy._prepare_after_crash` fill in the "setup" call, and then
   starts a new process. There "build" runs the factories, and "setup" is `EnvShard.take_over`. Each
   env gets its latest result from `Latest`, its game, settings and a seed from its `Journal`, and
   the error that says how the worker was lost. `_envs/takeover.py` has the details.
5. `recover` calls `EnvShard.resume`, which waits behind "setup", and which takes the lost call's
   place in `gather`. The actions are not sent again. Instead each env answers with a row that ends
   its episode: the last observation and info, reward 0, and the flags `truncated` and `crashed`.
   With "same_step", a reset follows in the same row. An env that was replaying its ending replays
   it again, with only `crashed` added.
6. `Reader.make_step` makes one `Step` from all the rows. Later steps go by message until the new
   worker has done real work, such as a step. That clears `restarts_in_a_row`, and only an answer
   can show it.

With `on_crash="raise"`, or after `max_restarts`, `recover` starts nothing in stage 3. `gather` then
raises the lost call's error, and the other envs' results are in `batch.last`. For a step from
`send`, `FirstReady._recover_or_raise` does what `gather` does here.

A restore
---------

1. `snapshots.restore` has the snapshot's idle process fork once for each env: see
   `_copying/__init__.py`. Each copy has a temporary `Worker`. If any copy fails, all are ended, and
   the batch is unchanged.
2. The envs' steps in flight are discarded. `ShardProxy.restore` then queues a `Replacement` in each
   env's own `Worker`. Like any command, this suspends lockstep.
3. If the former process is still running a call, it is closed first, which interrupts the call
   after two seconds. The env's `Worker`, in the caller, then runs `ShardProxy._prepare_copy`. This
   makes the snapshot's result the env's latest, and the snapshot's journal the env's. The two
   `Worker` objects then swap their connections, so the temporary one gets the former process, which
   is closed.
4. The copy's "setup" call is `EnvShard.take_over`. The copy still believes that it is the env of
   which the snapshot was taken, so this gives it its id, its row, the buffer and the table.
5. Once all "setup" calls are done, `Seeder.seed_now` reseeds each copy if `seed=` was given. An
   error there does not undo the restore. `restore` returns the envs' latest results, which are now
   the snapshot's.
"""
