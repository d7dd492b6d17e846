import pytest

from tests.cli.support import new_shell
from tests.health.driver import Driver, build


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture
def driver(library, tmp_path):
    return Driver(library, tmp_path / "driver")


@pytest.fixture
def shell():
    with new_shell() as shell:
        yield shell
