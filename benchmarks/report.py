"""Results as a table, as JSON and as a chart."""

import json
import os
import platform
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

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
