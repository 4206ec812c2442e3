"""Searches a tree of shell commands for a way to load some orders into a database.

Each node is a snapshot of an env, with its working folder and its open database. Commands that
destroy files or hang are among those tried, and cost only their own branch.
"""

import sqlite3
import subprocess
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tqdm import tqdm

from remoteobj import AsyncBatch, ProcessBackend, register_at_copy

ORDERS = "item;price\ntea;3\nrice;2\ntea;3\nsalt;1\n"
COMMANDS = [
    "rm -f orders.csv",
    "sleep 100",
    "sed -i /^item/d orders.csv",
    "sed -i 's/;/,/' orders.csv",
    "sort -u -o orders.csv orders.csv",
    ".import",
]


class Workshop:
    """An action is a shell command, or ".import", which adds the file's rows to the database."""

    def __init__(self) -> None:
        self.connect()
        self.db.execute("create table orders (item, price integer)")
        register_at_copy(
            before=self.close, after_in_source=self.connect, after_in_copy=self.connect
        )

    def connect(self) -> None:
        self.db = sqlite3.connect("shop.db", isolation_level=None)

    def close(self) -> None:
        self.db.close()

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        return self.observe(), {}

    def step(self, command: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if command == ".import":
            rows = [line.partition(",")[::2] for line in Path("orders.csv").read_text().split()]
            self.db.executemany("insert into orders values (?, ?)", rows)
        else:
            subprocess.run(command, shell=True, check=True)
        found = self.db.execute("select count(*), sum(price) from orders").fetchone()
        is_over = found[0] > 0 or not Path("orders.csv").exists()
        return self.observe(), float(found == (3, 6)), is_over, False, {}

    def observe(self) -> str:
        return "".join(path.read_text() for path in Path().glob("*.csv"))


def search(template: str) -> list[str]:
    """Breadth first. Every command is tried from a node at once, each in a branch of its own."""
    backend, factories = ProcessBackend(workdir=template), [Workshop] * len(COMMANDS)
    with AsyncBatch(factories, backend=backend, soft_timeout=0.5, on_error="truncate") as batch:
        seen, nodes = {batch.reset().obs[0]}, deque([(batch[0].snapshot(), list[str]())])
        with tqdm(desc="searching", unit="node", total=8) as progress:
            while nodes:
                snapshot, path = nodes.popleft()
                with snapshot:
                    batch.restore(snapshot)
                step = batch.step(COMMANDS)
                progress.update()
                for env, command in enumerate(COMMANDS):
                    if step.rewards[env]:
                        return [*path, command]
                    if not step.dones[env] and step.obs[env] not in seen:
                        seen.add(step.obs[env])
                        nodes.append((batch[env].snapshot(), [*path, command]))
    raise SystemExit("no sequence of these commands loads the orders")


def main() -> None:
    with TemporaryDirectory() as template:
        Path(template, "orders.csv").write_text(ORDERS)
        commands = search(template)
        assert Path(template, "orders.csv").read_text() == ORDERS
    print(f"solved in {len(commands)} commands:", *commands, sep="\n  ")


if __name__ == "__main__":
    main()
