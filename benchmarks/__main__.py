import argparse
import logging
from pathlib import Path

from benchmarks import footprint, racing, report
from benchmarks.races import races
from remoteobj._step.loop import IN_USE


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("--only", default="", help="run the races whose names contain this")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--out", type=Path, default=Path("build"), help="for the JSON and chart")
    options = parser.parse_args()
    results = []
    logging.getLogger("remoteobj").setLevel(logging.ERROR)  # Slow layouts are raced on purpose.
    print(f"The step loop is {IN_USE}.\n")
    print(report.HEADER)
    for race in races():
        if options.only in race.name:
            rows = racing.run(race, options.rounds)
            print(*map(report.table_row, rows), sep="\n", flush=True)
            results += rows
    if not results:
        parser.error(f"no race is named like {options.only!r}")
    figures = {} if options.only else footprint.measure()
    for name, value in figures.items():
        print(f"{name}: {value}")
    path = options.out / "benchmarks.json"
    report.write_json(path, rounds=options.rounds, results=results, footprint=figures)
    report.draw(path.with_suffix(".png"), results)
    if not options.only:
        report.draw_peers(options.out / "speed.png", results)
    print(f"wrote {path}, and charts beside it")


if __name__ == "__main__":
    main()
