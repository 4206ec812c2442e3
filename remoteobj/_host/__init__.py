"""The worker's end of the conversation: the object, and the commands that reach it.

Start with `protocol.py` for the messages, `verbs.py` for what each command does, and `host.py` for
how a command is run. An object in the caller's own process is served by the same code.
"""
