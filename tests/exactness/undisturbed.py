"""The same script with no ftd, in ranks forked from a process that has imported torch once."""

import multiprocessing
import os
import threading
import time
from multiprocessing.connection import wait

from tests.exactness import script
from tests.exactness.dumps import read_dumps

PATIENCE_S = 120
PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", __name__]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}

# Starting a process polls the other threads' too, and may take their exit codes.
_one_at_a_time = threading.Lock()


def run_undisturbed(habits, size, folder):
    """Returns each rank's dump."""
    folder.mkdir()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    ranks = [context.Process(target=_rank, args=(habits, r, size, folder)) for r in range(size)]
    with _one_at_a_time:
        try:
            for rank in ranks:
                rank.start()
            deadline = time.monotonic() + PATIENCE_S
            while (left := [rank.sentinel for rank in ranks if rank.exitcode is None]) and not any(
                rank.exitcode for rank in ranks
            ):
                assert wait(left, deadline - time.monotonic()), "the undisturbed run timed out"
            failed = any(rank.exitcode for rank in ranks)
        finally:
            for rank in ranks:
                if rank.is_alive():
                    rank.kill()
                    rank.join(PATIENCE_S)
    assert not failed, f"the undisturbed run failed\n{(folder / 'output.log').read_text()}"
    return read_dumps(folder, size)


def _rank(habits, rank, size, folder):
    log = os.open(folder / "output.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(ON_LOOPBACK, RANK=str(rank), WORLD_SIZE=str(size))
    script.main(habits, folder, init_method=f"file://{folder}/meeting", rank=rank, world_size=size)
