import pytest

from tests.cli.support import new_shell
from tests.s3_server import s3_server


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def shell():
    with new_shell() as shell:
        yield shell
