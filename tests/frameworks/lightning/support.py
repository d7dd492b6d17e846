import torch


def assert_same_outcome(actual, expected, tolerance=1e-9):
    for key, value in expected.items():
        if key in ("weights", "batches", "epochs"):
            assert len(actual[key]) == len(value), (key, actual[key], value)
            message = lambda text, key=key: f"{key}: {text}"  # noqa: E731
            torch.testing.assert_close(actual[key], value, rtol=0, atol=tolerance, msg=message)
        else:
            assert actual[key] == value, key
