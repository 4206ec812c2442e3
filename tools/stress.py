"""Run the fault tests again and again while every core is kept busy, to bring out races."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

_BURN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go on at once")
    options, pytest_arguments = parser.parse_known_args()
    command = [sys.executable, "-m", "pytest", "-q", "tests/workers", *pytest_arguments]

    def run(_: int) -> bool:
        result = subprocess.run(command, capture_output=True, text=True)
        print(result.stdout if result.returncode else result.stdout.splitlines()[-1], flush=True)
        return result.returncode == 0

    burners = [subprocess.Popen([sys.executable, "-c", _BURN]) for _ in range(os.cpu_count() or 1)]
    try:
        with ThreadPoolExecutor(options.jobs) as pool:
            passed = sum(pool.map(run, range(options.times)))
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
    print(f"{passed} of {options.times} runs passed")
    return int(passed < options.times)


if __name__ == "__main__":
    sys.exit(main())
