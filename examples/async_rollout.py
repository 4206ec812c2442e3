"""Give each TextWorld game its own coroutine, as an LLM-agent rollout would.

The policy is a stand-in: it only waits, as a request to a model would, then picks at random.
"""

import asyncio
import random
import time

from games import make_env, make_games
from tqdm.asyncio import tqdm

from remoteobj import AsyncBatch


async def stand_in_policy(text: str, commands: list[str]) -> tuple[str, float]:
    seconds = random.uniform(0.01, 0.1)
    await asyncio.sleep(seconds)
    return random.choice(commands), seconds


async def play(batch: AsyncBatch, env: int) -> tuple[bool, float]:
    """Play one episode, at its own pace. Return whether it was won, and the policy's time."""
    view = batch[env]
    (text,), infos = await view.areset()
    done, waited = False, 0.0
    while not done:
        command, seconds = await stand_in_policy(text, infos["admissible_commands"][0])
        (text,), _, (done,), infos = await view.astep([command])
        waited += seconds
    return infos["won"][0], waited


async def main(batch: AsyncBatch) -> None:
    start = time.monotonic()
    results = await tqdm.gather(*(play(batch, env) for env in range(len(batch))), desc="episodes")
    wins, waits = zip(*results, strict=True)
    print(f"won {sum(wins)} of {len(wins)} episodes with the stand-in policy")
    print(f"{sum(waits):.1f} s of waiting for it took {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    games = make_games() * 2
    with AsyncBatch([make_env] * len(games)) as batch:
        batch.load(games)
        asyncio.run(main(batch))
