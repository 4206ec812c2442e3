"""The `async def` tools of `compat.trl.isolated` overlap, even when their bodies block."""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import Any

from remoteobj.compat.trl import isolated


class Waiter:
    def reset(self) -> None:
        pass

    async def wait(self, seconds: float) -> str:
        time.sleep(seconds)  # This blocks, so without isolation the tools take turns.
        return "done"


def seconds_for_rollouts(
    count: int = 4, tool_seconds: float = 0.5, is_isolated: bool = True
) -> float:
    """Time a reset and one tool call in each. TRL keeps its envs, so their start is not counted.

    As in `GRPOTrainer`, resets take turns, and tools are gathered on a loop in another thread.
    """
    factory: Callable[[], Any] = isolated(Waiter, timeout=60) if is_isolated else Waiter
    envs = [factory() for _ in range(count)]

    async def use_tools(seconds: float) -> object:
        return await asyncio.gather(*(env.wait(seconds=seconds) for env in envs))

    asyncio.run(use_tools(0))  # A worker starts its event loop on its first `async` call.
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        start = time.perf_counter()
        for env in envs:
            env.reset()
        results = asyncio.run_coroutine_threadsafe(use_tools(tool_seconds), loop).result()
        assert results == ["done"] * count
        return time.perf_counter() - start
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def main() -> None:
    print("Four rollouts, each with an async tool that blocks for 0.5 s:")
    print(f"without isolation: {seconds_for_rollouts(is_isolated=False):.2f} s")
    print(f"isolated: {seconds_for_rollouts():.2f} s")


if __name__ == "__main__":
    main()
