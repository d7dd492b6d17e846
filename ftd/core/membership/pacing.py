"""How a job slows its turns and pings as it grows, so that its coordinator keeps up."""

from ftd.core import timing

SHORT_TURN_S = 0.005
REST_S_PER_HOST = 160e-6
LONGEST_REST_S = 0.25
PINGS_A_SECOND = 1000
RETRIES_A_SECOND = 100
MAX_PROBES = 32  # of gossip, in one turn


def rest_after(worked_s: float, hosts: int) -> float:
    """Returns how long a coordinator rests after a turn.

    A turn costs time for each host, so a large job takes its events in batches.
    """
    rest = max(worked_s, hosts * REST_S_PER_HOST)
    return min(rest, LONGEST_REST_S) if rest > SHORT_TURN_S else 0.0


def ping_rest(hosts: int) -> float:
    """Returns the time between pings of a host that answers. The coordinator pings them all."""
    return min(max(hosts / PINGS_A_SECOND, timing.PING_INTERVAL_S), timing.REFRESH_S)


def ping_retry(silent: int) -> float:
    """Returns the time between pings of a silent host. In a partition, there are many."""
    return min(max(silent / RETRIES_A_SECOND, timing.PING_INTERVAL_S), timing.REFRESH_S)
