import warnings
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def undisturbed_process():
    """Lightning sets torch's defaults, and has much advice."""
    with warnings.catch_warnings(action="ignore"):
        yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def cluster(cluster):
    cluster.script = Path(__file__).with_name("job.py")
    return cluster
