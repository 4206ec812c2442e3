"""The parts of `remoteobj.compat.trl.isolated`.

TRL's trainers build envs from a factory, and offer each public method of an env to the model as a
*tool*. They call `reset` before each episode, and `get_reward` after it. A *rollout* lasts from one
`reset` to the next. It has *failed* if its worker was lost, by a crash or a timeout. A failed
rollout must not end the training, so the caller then answers in the env's place.

In the caller, from the outside in:

- `stand_in`: the object that TRL gets, whose class has the methods of the real env's class.
- `driver`: what each method call and attribute access on that object does.
- `rollout`: the calls of one rollout, and whether it has failed.
- `worker`: the env's worker, which lasts from one rollout to the next.
- `saved_attributes` and `scores`: the attributes and the reward of a failed rollout.

In the worker, `in_worker` describes the env and runs its tools, and `attribute_copies` pickles its
attributes. Workers import this file too, so it must import nothing.
"""
