"""Thin wrappers of what the operating system and the Python runtime offer.

The layers above call these, so that they need not know which system or which build of Python they
run on. Nothing here knows about calls, proxies or batches.

    platform.py           which system this is
    cores.py              how many cores a process can use, also under a container's quota
    descriptors.py        opening pipes, eventfds and files in memory
    buffers.py            flushing the buffers of Python's files
    poll.py               waiting for descriptors, with a short spin before sleeping
    doorbell.py           waking all of a batch's workers with one write
    proc.py               this process's open files and memory maps
    processes.py          forking, listing and interrupting processes
    command_processes.py  stopping the processes that a command has started
    orphans.py            ending the processes that a worker has left behind
    threads.py            listing and stopping native threads
    signals.py            postponing Ctrl-C
    locks.py              locks that Ctrl-C cannot leave held
    exiting.py            the steps of Python's exit, one at a time
    modules.py            the program's imported modules, and its stack
    random_streams.py     the memory of the global random streams
    root_seeds.py         seeds that follow from the global random streams
"""
