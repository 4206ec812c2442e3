"""Defines `Resource`: one kind of thing that a fork would share with its parent, or would lose.

The `Copier` has a list of resources, and takes them through these steps for each copy:

    running source    pause ── check ── prepare ──┬── resume_source
    snapshot                            prepare ──┤
                                                 fork
    new snapshot                                  ├── set_up_copy
    new running copy                              └── set_up_copy ── resume_copy

Each step is taken for all resources before the next step begins. The steps go in the order of the
list, except that the two which resume go backwards.

A resource is copied with the rest of the worker's memory, so what it stores in one step is there
for the later steps, in the copy too. A snapshot stays paused, so what `check` found stays true, and
`set_up_copy` runs again in each copy of the snapshot.
"""

from __future__ import annotations

from typing import NoReturn

from remoteobj._copying.ownership import Ownership

_HARM_OF_SHARING = "the copies would share that, and change each other's state"


class Resource:
    """The steps by which one kind of thing is copied. By default each step does nothing."""

    def pause(self) -> None:
        """In a running source: stop what can be started again.

        `resume_source` follows even if this raises.
        """

    def check(self, ownership: Ownership) -> None:
        """In a paused source: record what a copy will need, or else `refuse`."""

    def prepare(self) -> None:
        """In the source, just before each fork: record what must be fresh for that one copy."""

    def resume_source(self) -> None:
        """In the source: undo `pause`, whether or not the copy was made."""

    def set_up_copy(self) -> None:
        """In the new copy: replace what it shares with its source. An error fails the copy.

        This runs in a snapshot, and again in each copy of that snapshot. The copy has one thread,
        and its source waits for it. So this must not block.
        """

    def resume_copy(self) -> None:
        """In a copy that is to run, exactly once: undo `pause`, and start what the fork lost.

        This is the copy's first command. So it has a time limit, and its logs reach the caller.
        """

    def finish(self, ownership: Ownership) -> None:
        """In a worker that exits without finalizers: save or remove what is this worker's alone."""

    def own_fds(self) -> list[int]:
        """The descriptors that this resource keeps open, which must not count as the object's."""
        return []


def refuse(finding: str, remedy: str, harm: str = _HARM_OF_SHARING) -> NoReturn:
    """Raise the error that tells the user why the worker cannot be copied.

    The message is "cannot copy a worker that has {finding}: {harm}. {remedy}, or replay ...".

    Args:
        finding: What the worker has, such as "child processes (pids [12])".
        remedy: What the user can do: a sentence with a capital letter, but no full stop.
        harm: What would go wrong if the worker were copied.
    """
    raise RuntimeError(
        f"cannot copy a worker that has {finding}: {harm}. {remedy}, or replay the seed and the "
        "actions in another env instead"
    )


def hook_remedy(stop: str, start: str) -> str:
    """The usual remedy for `refuse`: to `stop` the thing in one hook, and `start` it in another."""
    return f"{stop} before each copy and {start} after it, with remoteobj.register_at_copy"
