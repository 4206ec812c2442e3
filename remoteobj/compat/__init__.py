"""Drop-ins: classes that replace the vector envs of other libraries, and run on remoteobj.

There is one public module for each library, and only that module imports the library. The class
that a drop-in replaces is called its *original*. A drop-in keeps the original's arguments and
results, and translates each method into a command on a `DropInBatch`.

`trl` is different: TRL has no vector env, so that module puts single envs in workers.
"""
