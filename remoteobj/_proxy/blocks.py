"""Keeps a `with` or `for` block over a live value from going on with a new object.

Suppose that a worker is restarted inside `with database.live:`. The new object has never entered
the block, so the rest of the block would commit half a transaction. To prevent that, a `Block`
remembers which process it began on, and each command first checks the blocks that are open around
it. A block whose process has been replaced is *broken*, and commands inside it raise.
"""

from contextvars import ContextVar
from dataclasses import dataclass

from remoteobj._errors import ClosedError
from remoteobj._workers.connection import Connection
from remoteobj._workers.worker import Worker


@dataclass(eq=False)
class Block:
    """One `with` or `for` statement of the user's, over an object in `worker`."""

    worker: Worker
    connection: Connection  # To the process that the block began on.
    is_loop: bool
    is_open: bool = True

    def is_broken(self) -> bool:
        """Return whether a new command would reach another process than the block began on."""
        return self.worker.is_leaving(self.connection)

    def close(self) -> None:
        self.is_open = False
        open_blocks.set(_still_open())


# The blocks that the current thread or task is in. Other threads and tasks are free to go on with
# the new object. A block that was ended from elsewhere, as by a finalizer, may linger here closed.
open_blocks: ContextVar[tuple[Block, ...]] = ContextVar("open_blocks", default=())


def _still_open() -> tuple[Block, ...]:
    return tuple(block for block in open_blocks.get() if block.is_open)


def begin_block(worker: Worker, connection: Connection, is_loop: bool) -> Block:
    """Open a block in the current thread or task."""
    block = Block(worker, connection, is_loop)
    open_blocks.set((*_still_open(), block))
    return block


def check_blocks(worker: Worker) -> None:
    """Raise `ClosedError` if the current thread or task is in a broken block of this worker."""
    for block in open_blocks.get():
        if not block.is_open or block.worker is not worker:
            continue
        worker.restart_if_lost()
        if not block.is_broken():
            continue
        if block.is_loop:
            # Raise only once: the loop may be over, and its iterator merely not yet freed.
            block.is_open = False
            raise broken_block_error("for")
        raise broken_block_error("with")


def broken_block_error(keyword: str) -> ClosedError:
    return ClosedError(
        f"the worker was replaced inside this `{keyword}` block, and its new object has seen "
        "nothing of the block so far. Leave the block, and begin it again"
    )
