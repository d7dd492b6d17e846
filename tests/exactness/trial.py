"""One plan, from start to verdict."""

from tests.exactness.disturbed import run_disturbed
from tests.exactness.undisturbed import run_undisturbed
from tests.exactness.verdict import judge


def run_trial(plan, folder):
    """Returns the verdict and the step that was restored, or raises AssertionError."""
    expected = run_undisturbed(plan.habits, plan.last_size, folder / "undisturbed")
    outcome = run_disturbed(plan, folder)
    return judge(plan, outcome, expected), outcome.restored_step
