"""Checks that what the ranks take to be equal is equal.

Each host saves replicated state only once, so a difference between ranks would be restored wrongly,
and silently. Every snapshot therefore carries digests. A difference that the script makes is named
once, and is from then on saved for each rank. Replicas that used to agree and now differ are
corrupt (`divergence.py`), and the job goes back to their last agreement.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ftd.core.checkpoint.inventory import SnapshotCopies
from ftd.core.detection.divergence import Divergence, judge_divergence
from ftd.core.incidents import rank_span
from ftd.core.membership.roll_call import RollCall
from ftd.protocol.consistency import Difference, KnownDifferences
from ftd.protocol.job.facts import Audit
from ftd.protocol.records import Cause, DetectorState, Ended, Generation
from ftd.protocol.snapshots import SnapshotId
from ftd.text import listed

AUDIT_S = 2.0  # for two hosts to say which keys differ
NAMED = 4
RANKS_NAMED = 64
_EXPECTED = ("buffers", "random")  # to differ, so nobody is told


class _Finding(NamedTuple):
    snapshot: SnapshotId
    differences: tuple[Difference, ...]
    divergence: Divergence | None
    at: float


class ConsistencyCheck:
    """Examines each snapshot of one generation once, and names the keys that differ."""

    def __init__(self, generation: Generation, notify: Callable[[Cause], None]) -> None:
        self.known = KnownDifferences(generation.detector_state.differing)
        self.causes: list[Cause] = []  # of going back
        self.failure: Ended | None = None
        self._culprits: list[Cause] = []  # the ejections that are called for
        self._notify, self._carried = notify, generation.detector_state
        self._examined: set[SnapshotId] = set()
        self._findings: list[_Finding] = []  # whose keys are being asked for
        self._corrupt: _Finding | None = None
        self._unsaved = False  # the state that the trainers ended with was saved wrongly

    @property
    def audit(self) -> Audit | None:
        """The open request to two hosts for their digests key by key."""
        return next((Audit(f.snapshot, f.differences[:NAMED]) for f in self._findings), None)

    @property
    def must_go_back(self) -> bool:
        return self._unsaved or self._corrupt is not None

    def review(
        self, roll: RollCall, complete: SnapshotId | None, stopped: bool, now: float
    ) -> RollCall:
        """Returns the roll without the snapshots that a corruption has made suspect.

        Once the trainers have `stopped`, no more ranks will add their digests.
        """
        for known in {report.retention.known_differences for report in roll.present}:
            self._learn(known)
        if complete is not None and complete.step > self._carried.diverged_at:
            self._carried = replace(self._carried, divergences=0, diverged_hosts=())
        self._examined &= roll.inventory.keys()
        for copies in self._unexamined(roll):
            if self._corrupt is None and (copies.has_every_rank or (stopped and copies.flawed)):
                self._examined.add(copies.snapshot)
                self._examine(roll, copies, now)
        self._name_keys(roll, now)
        for copies in roll.inventory.values():
            if copies.snapshot.generation == roll.generation.number:
                copies.known = self.known
        if self._corrupt is None:
            return roll
        agreed = {
            snapshot: copies
            for snapshot, copies in roll.inventory.items()
            if snapshot < self._corrupt.snapshot and (copies.whole or copies.given)
        }
        return dataclasses.replace(roll, inventory=agreed)

    def is_undecided(self, roll: RollCall) -> bool:
        """Whether the next generation has to wait for a verdict."""
        if self._corrupt is not None:
            return self._corrupt in self._findings
        return any(copies.flawed for copies in self._unexamined(roll))

    def eject_culprits(self, eject: Callable[[Cause], str]) -> None:
        """Ejects the outvoted hosts. `eject` returns what keeps a host in, if anything does."""
        while self._culprits:
            if objection := eject(cause := self._culprits.pop(0)):
                detail = f"has a wrong copy of {cause.detail}; it stays, as {objection}"
                self.causes.append(replace(cause, kind="kept", detail=detail))

    def _unexamined(self, roll: RollCall) -> list[SnapshotCopies]:
        current = (s for s in sorted(roll.inventory) if s.generation == roll.generation.number)
        return [roll.inventory[snapshot] for snapshot in current if snapshot not in self._examined]

    def _learn(self, more: KnownDifferences) -> None:
        differing = tuple(sorted({*self.known.differing, *more.differing}))
        self.known = KnownDifferences(differing, self.known.compared or more.compared)

    def _examine(self, roll: RollCall, copies: SnapshotCopies, now: float) -> None:
        if any(d.section.kind == "position" for d in copies.differences):
            return  # the ranks were caught at different places, so anything may differ
        news = [d for d in copies.differences if d.section.whole not in self.known.differing]
        replicas = [d for d in news if len(copies.assumed.get(d.section, ())) > 1]
        replicas = [d for d in replicas if d.section.kind == "synced"]
        divergence = None
        if replicas:
            equal = list(copies.assumed[replicas[0].section].values())
            divergence = judge_divergence(roll, self._carried, equal, self._excuse(roll, copies))
            if divergence.action != "accept":
                replicas[0] = Difference(replicas[0].section, divergence.witnesses)
                self._corrupt = _Finding(copies.snapshot, tuple(replicas), divergence, now)
                self._findings.insert(0, self._corrupt)
                return
        named = {s.entry for s in self.known.differing if s.kind not in _EXPECTED}
        self._learn(KnownDifferences(tuple(d.section.whole for d in news), copies.has_every_rank))
        drifts = [d for d in news if d.section.kind == "synced"]
        for told in (drifts, [d for d in news if d not in drifts and d.section.entry not in named]):
            if told := [d for d in told if d.section.kind not in _EXPECTED]:
                self._findings.append(_Finding(copies.snapshot, tuple(told), divergence, now))
        # Ranks that did not know yet have saved one copy of it, and take no further snapshot.
        unknown = {d.section.whole for d in copies.differences if d.section in copies.assumed}
        unknown -= set(roll.generation.detector_state.differing)
        if copies.flawed and copies.snapshot.final and unknown and not self._unsaved:
            self._unsaved = True
            self.causes.append(Cause("unshared", detail=min(unknown).entry))

    def _excuse(self, roll: RollCall, copies: SnapshotCopies) -> str:
        """Why replicas that differ in this snapshot show no fault of a host."""
        restore = roll.generation.restore
        was_compared = bool(restore and restore.layout and restore.layout.comparison)
        if not (self.known.compared or roll.view.state.compared or was_compared):
            return "they have differed from the start"
        if any(holding.digests.edited for _, holding in copies.holders):
            return "the script changed them after its last step"
        is_off = roll.settings.corruption_action == "warn"
        return "--corruption-action is warn" if is_off else ""

    def _name_keys(self, roll: RollCall, now: float) -> None:
        """Concludes the oldest finding, once its audit is answered or has timed out."""
        if (audit := self.audit) is None:
            return
        answers = (r.facts.audited for r in roll.present if r.facts.audit == audit)
        tables = {(t.section, t.rank): t.keys for answer in answers for t in answer}
        wanted = {(d.section, rank) for d in audit.differences for rank in d.ranks}
        if not wanted <= tables.keys() and now - self._findings[0].at < AUDIT_S:
            return
        finding, keys = self._findings.pop(0), []
        for difference in finding.differences:
            pair = [tables.get((difference.section, rank)) for rank in difference.ranks]
            keys += _differing_keys(pair) or [difference.section.entry]
        if self._findings:
            self._findings[0] = self._findings[0]._replace(at=now)
        self._conclude(roll, finding, listed(dict.fromkeys(keys), NAMED))

    def _conclude(self, roll: RollCall, finding: _Finding, keys: str) -> None:
        divergence, step = finding.divergence, finding.snapshot.step
        if finding.differences[0].section.kind != "synced":
            return self._notify(Cause("differs", detail=keys))
        if divergence is None:
            return self._notify(Cause("drift", detail=f"{keys} at step {step}"))
        hosts = ", ".join(divergence.hosts[:NAMED]) + " ..." * (len(divergence.hosts) > NAMED)
        where = f"on host{'s' * (len(divergence.hosts) > 1)} {hosts}"
        detail = f"{keys} at step {step}, {where}"
        if divergence.action == "accept":
            return self._notify(Cause("drift", detail=f"{detail}; {divergence.why}"))
        ranks = divergence.ranks[:RANKS_NAMED]
        evidence = (f"rank {rank_span(ranks)} differs from rank {divergence.witnesses[0]}",)
        if not divergence.outvoted:
            detail += "; with no majority, no host is ejected"
        cause = Cause("diverged", detail=detail, evidence=evidence)
        self.causes.append(cause)
        if divergence.action == "fail":
            self.failure = Ended("failed", divergence.why, (cause,))
        for host in divergence.hosts if divergence.outvoted else ():
            self._culprits.append(Cause("corrupted", host, detail=keys, evidence=evidence))
        return None

    def carry_over(self, carried: DetectorState, in_place: bool) -> DetectorState:
        """Adds what the next generation inherits. Processes that go on keep all differences."""
        own = self._carried
        count, step, hosts = own.divergences, own.diverged_at, own.diverged_hosts
        if self._corrupt and (divergence := self._corrupt.divergence):
            count, step = count + 1, self._corrupt.snapshot.step
            hosts = divergence.hosts[:NAMED] if divergence.outvoted else ()
        differing = tuple(s for s in self.known.differing if in_place or s.kind not in _EXPECTED)
        return replace(
            carried,
            differing=differing,
            divergences=count,
            diverged_at=step,
            diverged_hosts=hosts,
        )


def _differing_keys(pair: Sequence[dict[str, int] | None]) -> list[str]:
    if len(pair) < 2 or not pair[0] or not pair[1]:
        return []
    return [key for key in pair[0] | pair[1] if pair[0].get(key) != pair[1].get(key)]
