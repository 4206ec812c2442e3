"""The data of a step, which both the caller and its workers use, and the loop that writes it.

rows.py        each env's reward, flags and counts
obs_buffer.py  the shared memory for observations; `spaces.py` and `layout.py` lay it out
frozen.py      copies of all other values; `records.py` packs the usual infos
table.py       the shared memory through which a whole batch steps
messages.py    what a batch and its shards send each other when they do not use the table
loop_py.py     the hot loop over a shard's envs; `loop.py` chooses it or its twin, `loop_c.c`
collate.py     batching the values that are not in the buffer
seeds.py       the seeds that follow from the user's
"""
