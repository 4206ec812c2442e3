"""What a new worker gets from its caller: imports, module values, registered envs and seeds."""
