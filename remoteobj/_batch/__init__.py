"""Many environments behind proxies. Knows nothing of pipes or Ray.

In each worker, an `EnvGroup` holds an `Episode` for each env, and answers with rows.
In the caller, a `Fleet` sends the commands and keeps the rows; `Batch` is the user's face of it.
"""
