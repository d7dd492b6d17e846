import os
import threading
from contextlib import ExitStack

import pytest

from tests.cli.scripted_daemon import ScriptedDaemon
from tests.cli.stored_jobs import stored_job


@pytest.fixture
async def job(shell):
    """At store/lm in the shell's folder."""
    async with stored_job(shell.folder / "store" / "lm") as job:
        yield job


@pytest.fixture
def daemon(shell):
    """Starts one at FTD_SOCKET, or a private one by name."""
    private = shell.folder / f"ftd-{os.geteuid()}"
    private.mkdir(mode=0o700)

    def start(hosts, jobs=(), name=None):
        path = private / f"{name}.sock" if name else shell.folder / "default.sock"
        server = stack.enter_context(ScriptedDaemon(path, hosts, jobs))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def searching(shell):
    """Options with which a command looks for daemons, and finds only this test's."""
    shell.env["FTD_SOCKET"] = ""
    system = str(shell.folder / "default.sock")
    return {"setup": f"import ftd.protocol.control as c; c.SYSTEM_SOCKET = {system!r}"}
