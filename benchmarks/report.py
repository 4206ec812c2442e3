"""Results as a table, as JSON and as a chart."""

import json
import os
import platform
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.races import ASYNC, CALLER, PUFFER, SYNC

_PACKAGES = "numpy", "gymnasium", "textworld", "stable_baselines3", "pufferlib-core", "ray"
HEADER = (
    "| work | ours | against | our µs | their µs | speed ratio (quartiles) | target |\n"
    "|---|---|---|--:|--:|--:|---|"
)


def table_row(result: dict[str, Any]) -> str:
    low, high = result["quartiles"]
    target = result["target"]
    verdict = "" if target is None else f"{target:g}: {'**missed**' if _missed(result) else 'met'}"
    times = [f"{result[key]:,.{0 if result[key] > 99 else 1}f}" for key in ("our_us", "their_us")]
    ratio = f"{result['ratio']:.2f} ({low:.2f} to {high:.2f})"
    cells = result["work"], result["ours"], result["theirs"], *times, ratio, verdict
    return "| " + " | ".join(cells) + " |"


def _missed(result: dict[str, Any]) -> bool:
    return bool(result["target"] and result["ratio"] < result["target"])


def write_json(path: Path, **contents: Any) -> None:
    versions = {d.name: d.version for d in distributions() if d.name in _PACKAGES}
    machine = {"cores": os.cpu_count(), "python": platform.python_version(), **versions}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, **contents}, indent=1) + "\n")


def draw(path: Path, results: list[dict[str, Any]]) -> None:
    figure = Figure(figsize=(10, 0.25 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        colour = "tab:red" if _missed(result) else "tab:blue"
        axes.plot(result["quartiles"], [row, row], color=colour)
        axes.plot(result["ratio"], row, "o", color=colour, markersize=5)
        if result["target"]:
            axes.plot(result["target"], row, "k|", markersize=10)
    labels = [f"{each['work']}: {each['ours']} vs {each['theirs']}" for each in results]
    ticks = [0.25, 0.5, 1, 2, 5, 10, 20]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(results)), labels, fontsize=8)
    axes.set(ylim=(len(results), -1), xlabel="our speed over theirs (| target, red: missed)")
    axes.axvline(1, color="grey", linewidth=1)
    axes.grid(alpha=0.25)
    figure.savefig(path)


def draw_peers(path: Path, results: list[dict[str, Any]]) -> None:
    """The README's chart: each library's speed over that of a plain loop."""
    ours = (row for row in results if row["ours"] == CALLER)
    ratios = {(row["work"], row["theirs"].partition(" / ")[0]): row["ratio"] for row in ours}
    works = [work for work, theirs in ratios if theirs == PUFFER and (work, SYNC) in ratios]
    figure = Figure(figsize=(10.5, 3.4), layout="constrained")
    axes = figure.subplots()
    bars = {"remoteobj": "tab:blue", PUFFER: "tab:orange", ASYNC: "tab:grey"}
    for index, (name, colour) in enumerate(bars.items()):
        speeds = [ratios[work, SYNC] / ratios.get((work, name), 1) for work in works]
        places = [place + 0.27 * (index - 1) for place in range(len(works))]
        axes.bar(places, speeds, 0.27, label=name, color=colour)
    axes.axhline(1, color="black", linewidth=1, label=f"a plain loop ({SYNC})")
    axes.set_xticks(range(len(works)), [work.replace(" x", "\nx") for work in works], fontsize=9)
    axes.set_ylabel("speed, in plain loops")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)
