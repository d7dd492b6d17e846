"""What the launcher prints as the job goes along."""

import sys
from contextlib import suppress

from msgspec.structs import replace

from ftd import text
from ftd.core.checkpoint.protection import describe_protection
from ftd.core.incidents import (
    Incidents,
    as_notice,
    counts_steps,
    describe,
    grounds,
    plural,
    rank_span,
    source,
)
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.launcher import Invocation, Orders
from ftd.protocol.records import Cause, Ended, Generation, JobState, Noticed, View

_SOURCES = {"scratch": "scratch", "memory": "memory", "store": "the store"}
HOSTS_LISTED = 8


def say(host: str, message: str) -> None:
    _write(text.one_line(f"ftd[{host}]: {message}"))


def _write(line: str) -> None:
    with suppress(OSError):  # a closed terminal must not end the job
        sys.stderr.write(f"{line}\n")
        sys.stderr.flush()


class Console:
    def __init__(self, invocation: Invocation, view: View) -> None:
        self._invocation, self._me, self._view = invocation, invocation.member, view
        self._protection = ""  # as last said, without the size
        self._has_compared_arguments = False
        self._incidents = Incidents()
        self._note = ""
        self._overdue: Cause | None = None

    def ordered(self, orders: Orders) -> None:
        if orders.note and orders.note != self._note:
            say(self._me.name, orders.note)
        if orders.overdue and orders.overdue != self._overdue:
            say(self._me.name, f"WARNING: {describe([orders.overdue])}")
        elif self._overdue and not orders.overdue and self._view.state.status == "open":
            say(self._me.name, "the checkpoint is no longer overdue")
        self._note, self._overdue = orders.note, orders.overdue

    def protected(self, facts: HostFacts, orders: Orders) -> None:
        """Speaks once the first snapshot has shown how the ranks differ, and on any change."""
        if facts.protection and (
            orders.retention.known_differences.compared or orders.retention.complete
        ):
            line = describe_protection(
                facts.protection, orders.retention, self._invocation.settings
            )
            if (gist := line.partition(";")[2]) != self._protection:
                self._protection = gist
                say(self._me.name, f"protection: {line}")

    def saw(self, view: View) -> None:
        before, self._view = self._view.state, view
        generation, body = view.generation, view.head.body
        if generation is not None and generation.number != before.generation:
            self._incidents.add(replace(view.head, body=generation))
            self._begin(generation)
        if isinstance(body, Ended):
            reason = ": ".join(filter(None, [body.reason, describe(body.causes)]))
            joiner = ": " if body.outcome == "failed" else " "
            say(self._me.name, f"the job {body.outcome}{joiner}{reason}".rstrip())
            self._show_tracebacks(body.causes)
        elif not isinstance(body, Generation) and (incident := self._incidents.add(view.head)):
            say(self._me.name, f"training again: {incident.line()}")
        if isinstance(body, Noticed):
            self._show_tracebacks(tuple(cause for cause in body.causes if cause.stacks))
            for cause in body.causes:
                if cause.kind in ("differs", "drift"):  # the trainers' own were said as they came
                    say(self._me.name, as_notice(cause))
        self._compare_arguments(before)
        for checkpoint in view.state.checkpoints[-1:]:
            if not checkpoint.finite and checkpoint not in before.checkpoints:
                keys = ", ".join(getattr(body, "nonfinite", ())) or "see `ftd checkpoint list`"
                say(
                    self._me.name,
                    f"WARNING: the state at step {checkpoint.snapshot.step} is non-finite, with "
                    f"NaN or infinity ({keys}). The last good checkpoints are kept; "
                    "--resume-from goes back to one.",
                )

    def _compare_arguments(self, before: JobState) -> None:
        """With the running job's, or with the last run's if no trainer will do so."""
        generation, theirs = self._view.generation, before.launch.arguments
        if self._has_compared_arguments or generation is None or not theirs:
            return
        opens = generation.opens is not None and generation.members == (self._me,)
        if not opens and (before.status != "open" or not generation.training):
            return
        self._has_compared_arguments = True
        if theirs != self._invocation.launch.arguments and not (opens and generation.restore):
            whose = "the last run's" if opens else "the running job's, which it is to take part in"
            say(self._me.name, f"WARNING: the script's arguments on this host differ from {whose}")

    def _begin(self, generation: Generation) -> None:
        line = f"generation {generation.number}: {describe(generation.causes)}"
        if lost := max(generation.reached - generation.start_step, 0):
            line += f"; {plural(lost, 'step')} lost"
        if generation.training:
            ranks = generation.ranks()
            hosts = [f"{m.name}={rank_span(ranks[m.nonce])}" for m in generation.members]
            listed = " ".join(hosts[:HOSTS_LISTED]) + " ..." * (len(hosts) > HOSTS_LISTED)
            line += f"; {plural(generation.world_size, 'rank')} ({listed})"
            if counts_steps(generation):
                line += f" from step {generation.start_step}, from {_SOURCES[source(generation)]}"
        say(self._me.name, line)
        self._show_tracebacks(generation.causes)

    @property
    def _first_member(self) -> str:
        return self._view.generation.members[0].name if self._view.generation else ""

    def _show_tracebacks(self, causes: tuple[Cause, ...]) -> None:
        """On the host where it happened, so that a merged log has it once."""
        for cause in causes:
            if (cause.host or self._first_member) == self._me.name:
                for line in grounds(cause):
                    _write(text.one_line(f"    {line}"))
            if cause.traceback and cause.host == self._me.name:
                _write(text.lines(cause.traceback))
