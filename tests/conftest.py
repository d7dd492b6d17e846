import pytest

from tests.s3_server import s3_server


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("seaweed")) as server:
        yield server
