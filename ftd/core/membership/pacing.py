"""How a job slows its turns and pings as it grows, so that its coordinator keeps up."""

from ftd.core import timing

SHORT_TURN_S = 0.005
REST_S_PER_HOST = 160e-6
LONGEST_REST_S = 0.25
PINGS_A_SECOND = 1000
RETRIES_A_SECOND = 100
MAX_PROBES = 32  # of gossip, in one turn


def rest_after(worked_s: float, hosts: int) -> float:
    """A coordinator's turn costs time for each host, so a large job takes events in batches."""
    rest = max(worked_s, hosts * REST_S_PER_HOST)
    return min(rest, LONGEST_REST_S) if rest > SHORT_TURN_S else 0.0


def ping_rest(hosts: int) -> float:
    """Between pings of a host that answers. The coordinator sends and answers one for each."""
    return min(max(hosts / PINGS_A_SECOND, timing.PING_INTERVAL_S), timing.REFRESH_S)


def ping_retry(silent: int) -> float:
    """Between pings of a host that does not answer. In a partition, every host has many."""
    return min(max(silent / RETRIES_A_SECOND, timing.PING_INTERVAL_S), timing.REFRESH_S)
