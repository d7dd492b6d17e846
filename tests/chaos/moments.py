"""The moments of a recovery in place at which a second fault is aimed.

Each returns the hosts that it concerns while it lasts, and nothing otherwise.
"""

import time
from contextlib import contextmanager

PATIENCE_S = 5
FRESH_S = 0.1  # of the script's `--dawdle`, so that the rest is left for the strike


def survivors_park(hosts):
    return _fresh(hosts.journal.spoilt)


def generation_is_appended(hosts):
    return set(hosts.appends.held)


def standby_sets_up(hosts):
    return _fresh(hosts.journal.setting_up, hosts.pace.setup / 2) - hosts.journal.members


def joiner_steps(hosts):
    return _fresh(hosts.journal.joining)


def _fresh(times, age_s=FRESH_S):
    return {name for name, at in times.copy().items() if time.time() - at < age_s}


MOMENTS = {
    "while survivors park": survivors_park,
    "as a generation is appended": generation_is_appended,
    "while a standby sets up": standby_sets_up,
    "in a joiner's first step": joiner_steps,
}


@contextmanager
def first_of(hosts, names):
    """Yields the name and the hosts of the first of these moments to come, if one comes soon."""

    def await_one():
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            hosts.journal.read()
            for name in names:
                if concerned := MOMENTS[name](hosts):
                    return name, concerned
            time.sleep(0.01)
        return None, set()

    with hosts.appends.holding(generation_is_appended in map(MOMENTS.get, names)):
        yield await_one()
