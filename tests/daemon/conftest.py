import pytest

from tests.cli.support import new_shell


@pytest.fixture
def shell():
    with new_shell() as shell:
        yield shell
