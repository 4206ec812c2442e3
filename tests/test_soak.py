import pytest

from tests.support.processes import finish, start_script


@pytest.mark.release
@pytest.mark.timeout(150)
@pytest.mark.posix
def test_a_short_soak(tmp_path):
    """In a script, because the run suspends its own process."""
    source = """
        from tests.soak import soak
        tally, _, _ = soak(seed=1, steps=10_000, faults=48, timeout=1)
        assert tally.pop("env steps") >= 10_000
        assert tally.pop("cancels in time", 0) + tally.pop("late cancels", 0) == 40
        assert tally.pop("restores", 0) + tally.pop("recyclings", 0)
        print(*sorted(tally.items()))
    """
    counts = {"exception": 4, "handler": 4, "hang": 2, "interrupt": 12, "kill": 12, "log": 4}
    expected = " ".join(map(str, [("branch", 4), ("cancel", 4), *counts.items(), ("suspend", 2)]))
    assert finish(start_script(tmp_path, source), 140)[0] == expected + "\n"
