"""Strict equality of nested values: types, dtypes and shapes count."""

import numpy as np

STEP_FIELDS = (
    *("obs", "rewards", "terminated", "truncated", "dones", "infos", "ids", "replayed"),
    *("was_reset", "crashed", "crashes", "env_infos", "final_obs", "final_infos", "agent_mask"),
)


def assert_same(actual, expected, where="value"):
    assert type(actual) is type(expected), f"{where}: {actual!r} is not like {expected!r}"
    if isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        if expected.dtype.hasobject:
            assert_same(actual.tolist(), expected.tolist(), where)
        else:
            np.testing.assert_array_equal(actual, expected, where)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert actual == expected or (actual != actual and expected != expected), where


def fields(step):
    return {name: getattr(step, name) for name in STEP_FIELDS}
