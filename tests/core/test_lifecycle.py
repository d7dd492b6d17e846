"""The table of phases, and the paths that jobs take through it."""

import ast
from itertools import groupby
from pathlib import Path

import pytest

import ftd
from ftd.core.lifecycle import STOPPING, Lifecycle, Phase, Transition
from ftd.protocol.records import Ended, Generation
from ftd.sim.cluster import Cluster

TRAINS = Generation(1, (), True, ())


@pytest.fixture
def path(monkeypatch):
    """Returns the phases that coordinators have been in since the last call."""
    phases, advance = [], Lifecycle.advance

    def record(lifecycle, transition, now):
        advance(lifecycle, transition, now)
        phases.append(lifecycle.phase.name.lower())

    def take():
        names = [name for name, _ in groupby(phases)]
        phases.clear()
        return " ".join(names)

    monkeypatch.setattr(Lifecycle, "advance", record)
    return take


def test_a_lost_host_leads_straight_to_a_rescue(path):
    cluster = Cluster.training("abc", (1, 3))
    cluster["c"].vanish()
    cluster.trains_on("ab", within=5)
    assert path() == "running rescuing running"


def test_a_drain_goes_through_both_rounds_of_the_barrier(path):
    cluster = Cluster.training("abc", (1, 3))
    cluster["c"].drain()
    cluster.trains_on("ab", within=5)
    assert path() == "running holding flushing quitting running"


def signal_all_as_they_park(cluster):
    cluster["c"].signal()
    cluster.run_until(lambda: cluster["a"].job.coordinator.lifecycle.is_parking, within=1)
    cluster["a"].tell(exiting="SIGTERM")


@pytest.mark.parametrize(
    ("strike", "phases", "transitions"),
    [
        (lambda c: c["c"].kill(), "parking running", "PARKS RECONNECTED"),
        (lambda c: c["c"].drain(), "holding flushing parking running", "ALL_HELD RECONNECTED"),
        (lambda c: (c["b"].kill(), c["c"].kill()), "parking rescuing", "PARKS CANNOT_STAY"),
        (lambda c: (c["b"].hang(), c["c"].kill()), "parking rescuing running", "NOT_PARKED"),
        (signal_all_as_they_park, "holding flushing parking quitting", "ALL_HELD SAVED"),
    ],
)
def test_a_recovery_in_place_goes_through_parking(path, monkeypatch, strike, phases, transitions):
    cluster, taken = Cluster.training("abc", (2, 3), in_place=True), set()
    check = Lifecycle._assert_legal
    monkeypatch.setattr(
        Lifecycle, "_assert_legal", lambda self, row: (taken.add(row.name), check(self, row))
    )
    strike(cluster)
    cluster.run_until(lambda: cluster.generation.number > 1, within=12)
    cluster.run(0.1)
    assert path() == f"running {phases}" and taken >= set(transitions.split())


def test_only_a_repeated_failure_backs_off(path):
    cluster = Cluster.training("ab", (2, 2))
    for expected in ("running rescuing running", "running backoff rescuing running"):
        number = cluster.generation.number
        cluster["b"].crash_trainer()
        cluster.run_until(lambda number=number: cluster.generation.number > number, within=5)
        cluster.trains_on("ab", within=5)
        assert path() == expected


def test_a_turn_that_the_table_does_not_allow_fails(monkeypatch):
    cluster = Cluster.training("abc", (1, 3))
    monkeypatch.setattr(Transition.FLUSHED, "sources", ())
    cluster["c"].drain()
    with pytest.raises(AssertionError, match="FLUSHED is illegal in the phase FLUSHING"):
        cluster.trains_on("ab", within=5)


def test_so_does_a_record_that_it_does_not_allow(monkeypatch):
    cluster = Cluster.training("abc", (1, 3))
    monkeypatch.setattr(Transition.ENOUGH_HOSTS, "sources", ())
    cluster["c"].kill()
    with pytest.raises(AssertionError, match="ENOUGH_HOSTS is illegal in the phase RESCUING"):
        cluster.trains_on("ab", within=5)


@pytest.mark.parametrize("record", [TRAINS, Ended("finished", ""), Ended("failed", "")])
def test_no_record_closes_a_generation_whose_trainers_run(record):
    with pytest.raises(AssertionError, match="illegal in the phase RUNNING"):
        Lifecycle(TRAINS).check_record(record)


def test_an_order_to_stop_is_never_taken_back_or_changed():
    ways_out = {row for row in Transition if {*row.sources} & {*STOPPING}}
    assert ways_out == {Transition.ENOUGH_HOSTS, Transition.TOO_FEW_HOSTS, Transition.GAVE_UP}


def test_every_phase_is_reached_and_can_end():
    ends = {Phase.FINISHED, Phase.FAILED, Phase.STOPPED}
    reached, can_end = {Phase.FORMING}, set(ends)
    for _ in Phase:
        reached |= {row.target for row in Transition if reached & {*row.sources}}
        can_end |= {s for row in Transition if row.target in can_end for s in row.sources}
    assert reached == can_end == set(Phase)
    assert not any(ends & {*row.sources} for row in Transition)


def test_nothing_outside_the_job_sets_its_attributes():
    def is_job(node):
        return getattr(node, "id", None) == "job" or getattr(node, "attr", None) == "job"

    files = [p for name in ("daemon", "sim") for p in Path(*ftd.__path__, name).rglob("*.py")]
    assert files
    assert [
        f"{file.name}:{node.lineno}"
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and any(map(is_job, ast.walk(node.value)))
    ] == []
