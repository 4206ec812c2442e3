"""TextWorld games for the examples: generated once with `tw-make`, then cached."""

import runpy
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import textworld
from textworld.envs.wrappers import Filter, GenericEnvironment, Limit
from tqdm import tqdm

from remoteobj import ProxyPool

CACHE = Path(__file__).resolve().parents[1] / ".cache" / "games"

# A recipe is the arguments of `tw-make` for one game.
RECIPES = {  # From easy to hard.
    "coin-3": "tw-coin_collector --level 3 --seed 1",
    "quest-2": "custom --world-size 2 --nb-objects 5 --quest-length 2 --seed 1",
    "coin-6": "tw-coin_collector --level 6 --seed 1",
    "quest-3": "custom --world-size 4 --nb-objects 8 --quest-length 3 --seed 1",
    "coin-10": "tw-coin_collector --level 10 --seed 1",
    "quest-5": "custom --world-size 5 --nb-objects 10 --quest-length 5 --seed 1",
}
MAZE = {"maze": "tw-coin_collector --level 120 --seed 1"}  # 20 rooms, with a dead end at each.


def make_games(recipes: dict[str, str] = RECIPES) -> list[Path]:
    """Return the game file of each recipe, and generate those that are not in the cache."""
    missing = [name for name in recipes if not (CACHE / f"{name}.z8").exists()]
    if missing:
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder, ProxyPool(GameMaker, 2) as pool:
            jobs = [(Path(folder, f"{name}.z8"), recipes[name]) for name in missing]
            for game in tqdm(pool.map("make", jobs), "generating games", len(jobs)):
                # The game goes last: once it is in the cache, so is its description.
                for file in game.with_suffix(".json"), game:
                    file.replace(CACHE / file.name)
    return [CACHE / f"{name}.z8" for name in recipes]


class GameMaker:
    """Runs `tw-make` inside a worker. Starting it anew would take longer than making the game."""

    def make(self, job: tuple[Path, str]) -> Path:
        game, recipe = job
        tw_make = str(Path(sysconfig.get_path("scripts"), "tw-make"))
        sys.argv = [tw_make, *recipe.split(), "--silent", "--output", str(game)]
        runpy.run_path(tw_make, run_name="__main__")
        return game


def make_env(max_steps: int = 30, infos: textworld.EnvInfos | None = None) -> Any:
    """An env that can load any game. `infos` says what its info dict holds."""
    if infos is None:
        wanted = "admissible_commands", "description", "inventory", "objective", "won", "lost"
        infos = textworld.EnvInfos(**dict.fromkeys(wanted, True))
    return Filter(Limit(GenericEnvironment(infos), max_steps))
