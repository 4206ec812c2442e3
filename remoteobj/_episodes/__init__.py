"""`Episodes`: a client of a batch, which plays a pool of games and can be saved and resumed.

An env cannot be saved, so a run is resumed by *replay*: each running episode's game, seed, actions
and settings are recorded, and a new env is sent all of them again.

    episodes.py    the public class
    plan.py        which game, options and seed each episode gets
    transition.py  the work of one `reset`, `step` or `load_state_dict`, which survives errors
    records.py     what is recorded of each episode
    replay.py      sending a recording again
    state.py       the stored format
    access.py      all that this folder asks of a batch
    rows.py        joining an ending and the next episode's first result
    values.py      copies and fingerprints of the user's values
"""
