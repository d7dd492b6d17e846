"""Invariants 8 and 9, which need to know when faults ended and which hosts are bad."""

from collections.abc import Collection

from ftd.protocol.records import Ended, Generation, Record
from ftd.sim.cluster import Cluster
from ftd.sim.invariants import PLANNED_CAUSES
from ftd.sim.violation import BAD_HOSTS, COMMITS, require

SLACK_S = 20.0
SETTLING_S = 15.0  # after a fault, for hosts to find their coordinator


class StormInvariants:
    """Checks that commits come on time, and that bad hosts cost the job no commit.

    It goes by what the trainers and the store really did, never by ftd's own account.
    """

    def __init__(self, cluster: Cluster, longest_step_s: float, bad: Collection[str]) -> None:
        self._cluster, self._step_s, self._bad = cluster, longest_step_s, bad
        self.faulted_until = 0.0  # by anything but a planned change or the script's own habits
        self.store_faulted_until = 0.0
        self._saved = 0
        self._unsaved_since: float | None = None
        self._due_at: float | None = None
        self._recovering = False
        cluster.on_step, cluster.on_record = self._on_step, self._on_record

    def _on_record(self, record: Record) -> None:
        cluster, body = self._cluster, record.body
        saved = max(cluster.saved_steps, default=0)
        if saved != self._saved or cluster.step <= saved:
            self._saved, self._due_at = saved, None
            self._unsaved_since = cluster.now if cluster.step > saved else None
        if isinstance(body, Generation):
            self._recovering |= any(cause.kind not in PLANNED_CAUSES for cause in body.causes)
            if body.opens:  # nobody is left who knew the age
                self._unsaved_since = self._due_at = None
        if self._bad and isinstance(body, Generation | Ended):
            hosts = ", ".join(sorted(self._bad))
            failed = isinstance(body, Ended) and body.outcome == "failed"
            require(not failed, BAD_HOSTS, f"the job failed, though only {hosts} did")
            distrusts = any(cause.kind == "distrusted" for cause in body.causes)
            require(not distrusts, BAD_HOSTS, f"the job went back past a commit for {hosts}")

    def _on_step(self) -> None:
        cluster, now = self._cluster, self._cluster.now
        if self._recovering:
            self._recovering, self.faulted_until = False, max(self.faulted_until, now)
        if cluster.step <= self._saved:
            return
        self._unsaved_since = since = now if self._unsaved_since is None else self._unsaved_since
        interval_s, every = cluster.settings.persist_interval, cluster.script.persist_every
        if every is None:
            self._due_at = since + interval_s
        elif self._due_at is None and cluster.step // every > self._saved // every:
            self._due_at = now
        if self._due_at is None:
            return
        # A snapshot may be asked for, missed for want of a slot, and asked for again.
        work_s = SLACK_S + 4 * (self._step_s + cluster.script.copy_s) + 2 * cluster.upload_s
        calm_at = max(self._due_at, self.faulted_until + SETTLING_S)
        late_s = now - max(calm_at, self.store_faulted_until)
        require(late_s <= work_s, COMMITS, f"no commit {late_s:.0f} s after one fell due")
        if now - calm_at > work_s + (every * self._step_s if every else interval_s) / 2:
            hosts = [cluster[name] for name in cluster.members]
            silent = [host.name for host in hosts if host.alive and not host.orders.overdue]
            require(not silent, COMMITS, f"{', '.join(silent)} say nothing of a late checkpoint")
