import pytest

from tests.cli.stored_jobs import stored_job


@pytest.fixture
async def job(shell):
    """At store/lm in the shell's folder."""
    async with stored_job(shell.folder / "store" / "lm") as job:
        yield job
