"""What a new worker gets from its caller, so that it builds an object as the caller would have.

A worker is not a fork of the caller, and it never runs the user's script. So everything that it
should have is read in the caller when a group of workers is made, and is sent with the factory.
`bootstrap.py` does both halves, and is the place to start reading.

    what a worker inherits                              which module does it
    --------------------------------------------------  ------------------------------------------
    `sys.argv`, `sys.path`, the script's classes,       `bootstrap.py`
      and the key and start method of `multiprocessing`
    modules that the caller loaded by file name         `imports.py`
    the plain values in the user's own modules          `module_values.py`, with `plain_values.py`
                                                          in the caller, `patching.py` in the
                                                          worker, and `contents.py` in both
    envs registered with Gymnasium, Gym or TextWorld    `registries.py`
    seeds for the global random streams                 `seeding.py`
    shared memory, locks and pipes in a factory         `sharing.py` and `mapped_arrays.py`
    the lines that started the workers above it,        `nesting.py`
      by which an endless chain of workers is refused

The script's functions and globals travel with each message that uses them: see `_wire/script.py`.
Environment variables, the working folder and the interpreter's flags are given to the process when
it starts: see `_backends/`. docs/workers.md describes all this for users.
"""
