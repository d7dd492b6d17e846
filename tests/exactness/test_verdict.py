"""Proof that the verdict is strict, on made-up outcomes."""

from dataclasses import replace

import numpy
import pytest

from tests.exactness.disturbed import Outcome
from tests.exactness.habits import GENERATORS, Habits
from tests.exactness.plan import Plan
from tests.exactness.verdict import judge

HABITS = Habits(shared=("python", "numpy"), drawn=("torch",), turn=5)
CRASH = Plan(HABITS, (1, 1), "crash", rank=1, step=9)
SHRINK = Plan(HABITS, (1, 1, 1), "leave", rank=2, step=9)
RESEEDED = "ftd[a]: WARNING: rank 1 has lost random.torch"
NUDGED = numpy.array([1 + 1e-15])


def dumps():
    return [
        {f"random.{name}": bytes([HABITS.stream(name, rank)]) for name in GENERATORS}
        | {"net.0.weight": numpy.ones(1), "late_tally.count": rank, "sched.last_epoch": 4}
        for rank in range(2)
    ]


def verdict(plan, changes, line="", rank=1, **outcome):
    got = dumps()
    got[rank].update(changes)
    return judge(plan, replace(Outcome({0}, [line], set(), 1, 9, got), **outcome), dumps())


def having(plan, **habits):
    return replace(plan, habits=replace(plan.habits, **habits))


def test_rounding_is_allowed_only_after_a_resize():
    assert verdict(SHRINK, {"net.0.weight": NUDGED}) == "equal"
    with pytest.raises(AssertionError, match="off by"):
        verdict(CRASH, {"net.0.weight": NUDGED})
    with pytest.raises(AssertionError, match="off by"):
        verdict(SHRINK, {"net.0.weight": numpy.array([numpy.nan])})


@pytest.mark.parametrize(
    ("plan", "line", "rank"),
    [
        (CRASH, "ftd[a]: rank 1 has lost random.torch", 1),
        (CRASH, "script.py: WARNING: random.torch", 1),
        (CRASH, "ftd[a]: WARNING: rank 1 has lost random.numpy", 1),
        (CRASH, RESEEDED, 0),
        (having(CRASH, rescue=False), RESEEDED, 1),
        (having(CRASH, drawn=()), RESEEDED, 1),
        (replace(CRASH, fault="rerun", later_hosts=(2,)), RESEEDED, 1),
    ],
)
def test_a_warning_counts_only_from_ftd_by_name_and_where_the_loss_is_real(plan, line, rank):
    assert verdict(CRASH, {"random.torch": b"new"}, RESEEDED) == "named"
    with pytest.raises(AssertionError, match="values differ"):
        verdict(plan, {"random.torch": b"new"}, line, rank)


def test_a_name_excuses_only_what_depends_on_it():
    felt = having(CRASH, felt=("torch",))
    assert verdict(felt, {"net.0.weight": NUDGED}, RESEEDED) == "named"
    for plan, changes in [(CRASH, {"net.0.weight": NUDGED}), (felt, {"sched.last_epoch": 5})]:
        with pytest.raises(AssertionError, match="values differ"):
            verdict(plan, changes, RESEEDED)


def test_a_difference_that_a_snapshot_has_shown_may_not_be_lost():
    changes, line = {"late_tally.count": 0}, "ftd[a]: WARNING: late_tally is a survivor's"
    assert verdict(CRASH, changes, line, snapshot_step=5) == "named"
    with pytest.raises(AssertionError, match="values differ"):
        verdict(CRASH, changes, line, snapshot_step=6)


def test_stages_must_be_refused_by_key_and_nothing_else_may_be():
    stages, line = having(SHRINK, wrapper="stages"), "ftd[a]: the job failed: net.0.weight differs"
    assert verdict(stages, {}, line, codes={1}) == "refused"
    for plan, said, code in [(stages, "", 0), (stages, line[:22], 1), (SHRINK, line, 1)]:
        with pytest.raises(AssertionError):
            verdict(plan, {}, said, codes={code})


def test_streams_that_merge_and_false_alarms_fail():
    with pytest.raises(AssertionError, match="now share"):
        verdict(SHRINK, {"random.torch": bytes([0])}, RESEEDED)
    with pytest.raises(AssertionError, match="false alarm"):
        verdict(CRASH, {}, causes={"diverged"})
