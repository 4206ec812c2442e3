"""Check 1,000 generated programs in a pool, though 15 of them hang or crash their process.

    python examples/check_generated_code.py

A worker contains accidents, but it is no sandbox: the programs run with your permissions.
"""

import logging
import random
from collections import Counter
from typing import Any

from tqdm import tqdm

from remoteobj import CallTimeout, ProxyPool, WorkerDied

CASES = [(12, 18, 6), (7, 5, 1), (9, 0, 9)]  # Two numbers, and their greatest common divisor.

# Stand-ins for what a language model writes, each with the number of times that it occurs.
SAMPLES = {
    "def gcd(a, b):\n    return gcd(b, a % b) if b else a": 400,
    "from math import gcd": 300,
    "def gcd(a, b):\n    return min(a, b)": 185,
    "def gcd(a, b):\n    return gcd(b, a % b)": 60,
    "def gcd(a, b)\n    return a": 40,
    "def gcd(a, b):\n    while b:\n        a = a % b\n    return a": 8,
    "import os\ndef gcd(a, b):\n    os._exit(1)": 7,
}


class Checker:
    def check(self, source: str) -> bool:
        namespace: dict[str, Any] = {}
        exec(source, namespace)
        return all(namespace["gcd"](a, b) == expected for a, b, expected in CASES)


def generate_programs() -> list[str]:
    programs = list(Counter(SAMPLES).elements())
    random.Random(0).shuffle(programs)
    return programs


def verdict(outcome: bool | Exception) -> str:
    if isinstance(outcome, CallTimeout):
        return "hung"
    if isinstance(outcome, WorkerDied):
        return "crashed"
    if isinstance(outcome, Exception):
        return "raised"
    return "passed" if outcome else "wrong"


def main() -> None:
    logging.getLogger("remoteobj").setLevel(logging.ERROR)  # Here, restarts are no surprise.
    programs = generate_programs()

    # Recycling clears away whatever the programs have leaked.
    with ProxyPool(Checker, 4, timeout=1, recycle_after=100) as pool:
        outcomes = pool.map("check", programs, return_exceptions=True)
        verdicts = Counter(map(verdict, tqdm(outcomes, total=len(programs), unit="program")))

    for name in "passed", "wrong", "raised", "hung", "crashed":
        print(f"{name:8}{verdicts[name]:5}")


if __name__ == "__main__":
    main()
