"""Warns of jobs that a drain takes below their minimum of hosts, before and as it happens."""

from collections.abc import Collection, Iterator, Sequence

from ftd.cli.common.output import WARNING, say
from ftd.cli.maintenance.orders import Order, training_hosts
from ftd.core.incidents import plural
from ftd.hostlist import with_verb
from ftd.protocol.control import Status
from ftd.protocol.job.peers import SHORT_OF_HOSTS


def predict_shortfalls(status: Status, hosts: Collection[str]) -> Iterator[str]:
    """Yields a warning for each job that will, or may, have too few hosts left."""
    leaving = {*hosts, *(drain.host for drain in status.drains if drain.drained)}
    for job in status.jobs:
        members = training_hosts(job)
        staying = len(members - leaving)
        if members.isdisjoint(hosts) or staying >= job.min_hosts:
            continue
        # The daemon counts spares without naming them, so they may be among those drained.
        others = len(set(hosts) - members)
        if staying + max((job.spares or 0) - others, 0) >= job.min_hosts:
            continue
        certain = job.spares is not None and staying + job.spares < job.min_hosts
        spares = f" and {plural(job.spares, 'spare')}" if certain and job.spares else ""
        yield (
            f"this takes job {job.name} below its minimum of {plural(job.min_hosts, 'host')}, "
            f"to {staying}{spares}; it will wait for hosts"
            f"{'' if certain else ', unless spares step in'}"
        )


def warn_of_unseen_jobs(status: Status, hosts: Collection[str]) -> None:
    seen = {name for job in status.jobs for name in training_hosts(job)}
    if busy := {host.name for host in status.hosts if host.info.busy} & set(hosts) - seen:
        job = f"{with_verb(busy, 'serves', 'serve')} a job that is not visible from here"
        say(f"{job}, which may fall below its minimum; `ftd status` will show that", WARNING)


class ShortfallWatch:
    """Warns, once for each, of the jobs that the drain has stopped."""

    def __init__(self, orders: Sequence[Order]) -> None:
        self._hosts = {order.host for order in orders}
        self._daemons = dict.fromkeys(order.daemon for order in orders)
        self._warned: set[str] = set()

    def new_warnings(self) -> Iterator[str]:
        for daemon in self._daemons:
            for identity, who, note in self._stopped(daemon.before, daemon.status):
                if identity not in self._warned:
                    self._warned.add(identity)
                    yield f"{who} is now below its minimum ({note})"

    def _stopped(self, before: Status, now: Status) -> Iterator[tuple[str, str, str]]:
        affected = {job.id for job in before.jobs if training_hosts(job) & self._hosts}
        for job in now.jobs:
            if job.id in affected and job.phase == "forming":
                yield job.id, f"job {job.name}", job.note or SHORT_OF_HOSTS
        # Of jobs on other hosts, or of other users, there are only the hosts' notes.
        known = {name for job in before.jobs if job.id in affected for name in training_hosts(job)}
        hosts = _short_of_hosts(now) - _short_of_hosts(before) - known
        if hosts and not self._hosts <= known:
            yield SHORT_OF_HOSTS, f"a job on {min(hosts)}", SHORT_OF_HOSTS


def _short_of_hosts(status: Status) -> set[str]:
    return {host.name for host in status.hosts if host.info.note == SHORT_OF_HOSTS}
