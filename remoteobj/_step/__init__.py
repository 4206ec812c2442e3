"""The data of a step, which the caller and the envs' processes must read in the same way."""
