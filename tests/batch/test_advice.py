"""The line that says what would be faster. Its clock is a stand-in, so nothing here is timed."""

import itertools
import time
from functools import partial

import pytest

from remoteobj import SyncBatch
from remoteobj.compat.gymnasium import AsyncVectorEnv
from tests.support.envs import echoes

SLOW = partial(time.sleep, 0.003)


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr("remoteobj._batch.advice.usable_cores", lambda: 4)


def run_for_a_while(batch, monkeypatch, seconds_a_review):
    clock = itertools.count(0, seconds_a_review)
    monkeypatch.setattr("remoteobj._batch.advice.monotonic", lambda: next(clock))
    monkeypatch.setattr("remoteobj._batch.advice._ADVISE_AFTER_SECONDS", 2 * seconds_a_review)
    batch.reset()
    for _ in range(60):
        batch.step([SLOW] * 4)


@pytest.fixture
def not_yet_advised(monkeypatch):
    monkeypatch.setattr("remoteobj._batch.advice._has_advised", False)


def test_a_slow_layout_is_named_once_in_a_process(closing, not_yet_advised, monkeypatch, caplog):
    for _ in range(2):
        envs = closing(AsyncVectorEnv(echoes(), workers=1))
        run_for_a_while(envs, monkeypatch, 0.5)
    (message,) = caplog.messages
    assert message.endswith('workers="auto", use_caller=True would be faster.')
    assert (
        str(envs.stats()).endswith("would be faster.") and envs.stats().steps.tolist() == [60] * 4
    )


def test_the_advice_keeps_what_needs_workers_in_them(closing, not_yet_advised, monkeypatch, caplog):
    run_for_a_while(closing(AsyncVectorEnv(echoes(), workers=1, timeout=9)), monkeypatch, 0.5)
    assert caplog.messages[0].endswith(' workers="auto" would be faster.')


def test_following_the_advice_ends_it(closing, not_yet_advised, monkeypatch, caplog):
    envs = closing(AsyncVectorEnv(echoes(), workers=3, use_caller=True))
    run_for_a_while(envs, monkeypatch, 0.5)
    assert not caplog.messages and "faster" not in str(envs.stats())


def test_steps_that_are_a_small_part_of_the_run_are_not_mentioned(
    not_yet_advised, monkeypatch, caplog
):
    run_for_a_while(batch := SyncBatch(echoes()), monkeypatch, 1000)
    assert not caplog.messages
    assert str(batch.stats()).endswith(
        'AsyncBatch(workers="auto", use_caller=True) would be faster.'
    )
    assert "faster" not in str(batch[0].stats())
