"""Drop-ins for the batch envs of other libraries. Each module imports its library."""
