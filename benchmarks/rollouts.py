"""Rollouts of `compat.trl.isolated`, whose tools should overlap."""

import asyncio
import threading
import time

from remoteobj.compat.trl import isolated


class Waiter:
    def reset(self) -> None:
        pass

    def wait(self, seconds: float) -> str:
        time.sleep(seconds)
        return "done"


def seconds_for_rollouts(count: int = 4, tool_seconds: float = 0.5) -> float:
    """For a reset and one tool call in each. TRL keeps its envs, so their start is not counted.

    As in `GRPOTrainer`, resets take turns, and tools are gathered on a loop in another thread.
    """
    factory, loop = isolated(Waiter, timeout=60), asyncio.new_event_loop()
    envs = [factory() for _ in range(count)]

    async def use_tools() -> object:
        return await asyncio.gather(*(env.wait(seconds=tool_seconds) for env in envs))

    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        start = time.perf_counter()
        for env in envs:
            env.reset()
        assert asyncio.run_coroutine_threadsafe(use_tools(), loop).result() == ["done"] * count
        return time.perf_counter() - start
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
