"""Moves values between processes. This folder knows nothing of hosted objects or commands.

A value becomes a *packet* (`serialize.py`). A packet is wrapped in a *frame* (`framing.py`), and
the frame travels over a pair of pipes (`channel.py`), or through shared memory if it is large
(`shm.py`).

The other modules serve the values that plain pickle gets wrong:

- `arrays.py` and `tensors.py`: NumPy's arrays and torch's tensors.
- `code_pickler.py`: functions and classes that the other process cannot import.
- `script.py`: the globals of the user's script, which that code refers to.
- `exceptions.py`: errors, with their tracebacks.
- `foreign.py` and `portable.py`: pickles for a worker in another Python environment.
- `named.py`: `by_name`, which refers to code that only the worker can import.

The private parts of cloudpickle and of `multiprocessing` are used only in the two modules whose
names end in `_internals.py`. `tests/wire/test_private_parts.py` fails when such a part moves.
"""
