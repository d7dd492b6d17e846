"""The property: a run ends equal to an undisturbed one, or ftd has named the key."""

from fnmatch import fnmatchcase
from itertools import combinations

import numpy

from tests.exactness.excuses import excuses, learner_names, naming, sized
from tests.exactness.habits import AVERAGING_PERIOD, GENERATORS, LOCAL_SGD, STAGES

TOLERANCE = 1e-9  # after a resize, and otherwise none
LISTED = 8
ABSENT = "absent"


def judge(plan, outcome, expected):
    """Returns "equal", "named" or "refused", or else raises AssertionError."""
    alarms = outcome.causes & {"diverged", "corrupted"}
    assert not alarms, f"a false alarm: the ledger has a cause of kind {min(alarms)}"
    unsplittable = _unsplittable(plan, outcome)
    if outcome.codes != {0}:
        failures = [line for line in outcome.console if "the job failed" in line]
        assert outcome.codes == {1} and any(
            naming(failures, "the job failed", name) for name in unsplittable
        ), f"exit codes {sorted(outcome.codes)}: {''.join(failures[:1])}"
        return "refused"
    given = [excuse for excuse in excuses(plan, outcome) if excuse.is_given(outcome.console)]
    # A rescue that loses a difference, and says so, leaves nothing to refuse.
    kept = [name for name in unsplittable if not any(excuse.name == name for excuse in given)]
    assert not kept, f"resized, although {kept[0]} differs by rank"
    _check_streams(plan.habits, outcome.dumps)
    drifted = _check_drift(plan, outcome)
    found = list(differences(plan, outcome.dumps, expected))
    unexcused = [
        f"rank {rank} {path} {how}"
        for rank, path, how in found
        if not any(rank in excuse.ranks and _matches(path, excuse.paths) for excuse in given)
    ]
    assert not unexcused, f"{len(unexcused)} values differ: {'; '.join(unexcused[:LISTED])}"
    return "named" if found or drifted else "equal"


def differences(plan, dumps, expected):
    tolerance, incomparable = TOLERANCE * plan.resized, sized(plan)
    for rank, (got, wanted) in enumerate(zip(dumps, expected, strict=True)):
        for path in sorted(got.keys() | wanted.keys()):
            pair = got.get(path, ABSENT), wanted.get(path, ABSENT)
            if path in got and path in wanted and _matches(path, incomparable):
                continue
            if how := _difference(*pair, tolerance):
                yield rank, path, how


def _difference(got, wanted, tolerance):
    if type(got) is not type(wanted) or not isinstance(got, float | numpy.ndarray):
        if type(got) is type(wanted) and got == wanted:
            return ""
        return (
            "differs" if isinstance(got, bytes | tuple) else f"is {got!r:.40}, not {wanted!r:.40}"
        )
    got, wanted = numpy.asarray(got), numpy.asarray(wanted)
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if got.tobytes() == wanted.tobytes():
        return ""
    error = numpy.abs(got - wanted).max()
    return "" if error < tolerance else f"is off by {error:.1e}"


def _matches(path, patterns):
    return any(fnmatchcase(path, pattern) for pattern in patterns)


def _unsplittable(plan, outcome):
    """The entries that forbid a resize from the step that was restored."""
    habits, step, names = plan.habits, outcome.restored_step, []
    if not plan.resized or step == 0:
        return names
    if step is None:  # refused before any generation of the new size
        step = plan.step + habits.window
    if habits.wrapper in STAGES:
        names += [learner_names(habits)]
    if habits.bank == "differs" or (habits.bank == "differs_later" and step > habits.turn):
        names += ["bank"]
    return names


def _check_streams(habits, dumps):
    for generator in GENERATORS:
        path = f"random.{generator}"
        for one, other in combinations(range(len(dumps)), 2):
            were_equal = habits.stream(generator, one) == habits.stream(generator, other)
            assert (dumps[one][path] == dumps[other][path]) == were_equal, (
                f"ranks {one} and {other} {'no longer' if were_equal else 'now'} share {path}"
            )


def _check_drift(plan, outcome):
    habits = plan.habits
    if not plan.resized or habits.wrapper not in LOCAL_SGD:
        return False
    updates = outcome.restored_step // habits.window
    skipped_last = habits.scaler == "skipping" and habits.turn // habits.window + 1 == updates
    if drifted := updates % AVERAGING_PERIOD > skipped_last:
        warnings = naming(outcome.console, "WARNING", learner_names(habits))
        assert warnings, "replicas that had drifted were resized with no warning"
    return drifted
