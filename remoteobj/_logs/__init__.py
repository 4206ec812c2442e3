"""Carries log records and warnings from workers to the handlers and filters of their caller.

So a program that has set up logging or warning filters sees what its objects and envs report, as if
they ran in its own process. A *notice* is one log record or warning from a worker, as bytes.

    worker                                                    caller
    capture.py ──┬── notice_file.py, ahead of the reply ──┬──> replay.py
         ^       └── or else inside the reply ────────────┘        │
         └────── levels and warning filters, with a command ───────┘

The caller sends its settings, so that a worker does not send what the caller would not show.
"""
