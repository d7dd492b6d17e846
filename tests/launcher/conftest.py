import pytest

from tests.e2e.cluster import Cluster
from tests.launcher.torchrun.support import isolate


@pytest.fixture
def cluster(tmp_path):
    cluster = isolate(Cluster(tmp_path))
    yield cluster
    cluster.close()
