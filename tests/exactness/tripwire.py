"""Holds one rank at the planned point, once, while the test brings the fault about."""

import os
import signal
import time

from tests.exactness.plan import DEATHS

REACHED, RELEASED = "reached", "released"  # files in the seed's folder
PATIENCE_S = 120
SLOW_POINT_S = 0.05


class Tripwire:
    def __init__(self, plan, folder):
        self._plan, self._folder, self._tripped = plan, folder, False
        fresh = not (folder / REACHED).exists()
        self._armed = fresh and plan.fault and plan.rank == int(os.environ["RANK"])

    def __call__(self, point, step):
        plan = self._plan
        if self._tripped and plan.fault not in DEATHS:
            time.sleep(SLOW_POINT_S)  # or the steps could run out before the order to stop arrives
        elif self._armed and (point, step) == (plan.point, plan.step):
            self._armed, self._tripped = False, True
            (self._folder / REACHED).touch()
            _wait((self._folder / RELEASED).exists, "the release")
            if plan.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)


def _wait(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
