import pytest

from tests.soak import soak


@pytest.mark.timeout(120, method="thread")  # The run has its own use for SIGALRM.
def test_a_short_soak():
    tally, _, _ = soak(seed=1, steps=10_000, faults=40, timeout=1)
    assert tally.pop("env steps") >= 10_000
    assert tally == {"kill": 12, "interrupt": 16, "exception": 8, "hang": 4}
