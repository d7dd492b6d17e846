import warnings
from pathlib import Path

import pytest
import torch

from tests.e2e.cluster import Cluster


@pytest.fixture(autouse=True)
def undisturbed_process():
    """Lightning sets torch's defaults, and has much advice."""
    with warnings.catch_warnings(action="ignore"):
        yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.script = Path(__file__).with_name("job.py")
    yield cluster
    cluster.close()
