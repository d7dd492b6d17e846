import os
from unittest.mock import patch

import pytest

from tests.e2e.conftest import cluster

__all__ = ["cluster"]


@pytest.fixture(autouse=True)
def own_environment():
    """The frameworks set variables, which the processes of later tests would inherit."""
    with patch.dict(os.environ):
        yield
