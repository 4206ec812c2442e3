"""`with` and `for` blocks over an object, which must not go on with another after a restart."""

from contextvars import ContextVar
from dataclasses import dataclass

from remoteobj._errors import ClosedError
from remoteobj._workers.connection import Connection
from remoteobj._workers.worker import Worker


@dataclass(eq=False)
class Block:
    worker: Worker
    connection: Connection  # That which the block began on.
    is_loop: bool
    is_open: bool = True

    def is_broken(self) -> bool:
        return self.worker.is_leaving(self.connection)

    def close(self) -> None:
        self.is_open = False
        open_blocks.set(tuple(each for each in open_blocks.get() if each.is_open))


# Each thread and task has its own, and others go on with the new object.
open_blocks: ContextVar[tuple[Block, ...]] = ContextVar("open_blocks", default=())


def begin_block(worker: Worker, connection: Connection, is_loop: bool) -> Block:
    block = Block(worker, connection, is_loop)
    open_blocks.set((*(each for each in open_blocks.get() if each.is_open), block))
    return block


def check_blocks(worker: Worker) -> None:
    for block in open_blocks.get():
        if block.is_open and block.worker is worker:
            worker.restart_if_lost()
            if block.is_broken():
                block.is_open = not block.is_loop  # Its iterator may only be lying around.
                raise broken_block_error("for" if block.is_loop else "with")


def broken_block_error(keyword: str) -> ClosedError:
    return ClosedError(
        f"the worker was replaced inside this `{keyword}` block, and its new object has seen "
        "nothing of that. Leave the block, and begin it again"
    )
