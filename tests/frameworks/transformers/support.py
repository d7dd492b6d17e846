import pytest


def assert_same_outcome(actual, expected):
    for key, weight in expected["weights"].items():
        assert (actual["weights"][key] - weight).abs().max() < 1e-9, key
    for name in ("step", "best_step", "tokens", "events", "rates"):
        assert actual[name] == expected[name], (name, actual[name], expected[name])
    # The trainer sums its losses in float32.
    for log, other in zip(actual["logs"], expected["logs"], strict=True):
        assert log == pytest.approx(other, rel=1e-5), (log, other)
