import pytest

from tests.health.driver import Driver, build


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture
def driver(library, tmp_path):
    return Driver(library, tmp_path / "driver")
