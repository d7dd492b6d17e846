"""The nine invariants, and the error that a run raises when it breaks one."""

LEDGER = "1. The ledger is gapless and immutable, and each record is valid after its predecessor"
DIGESTS = "2. Every unpruned commit matches its digests"
RESTORE = "3. A generation's ranks restore one identity, never older than the newest intact commit"
HISTORY = "4. Planned changes lose no step, and the surviving history has each step once"
MAJORITY = "5. A healthy majority that reaches the store is never evicted"
BOUNDED = "6. Memory and queues are bounded"
RESUMES = "7. Once faults cease, steps and commits resume within a bound"
COMMITS = "8. A due checkpoint is committed within a bound, or every host says that it is not"
BAD_HOSTS = "9. Unhealthy hosts never fail or roll back a job that can do without them"


class Violation(AssertionError):
    """A run broke `invariant`, which is one of the constants above."""

    def __init__(self, invariant: str, detail: str) -> None:
        super().__init__(f"invariant {invariant}: {detail}")
        self.invariant = invariant


def require(condition: object, invariant: str, detail: str) -> None:
    if not condition:
        raise Violation(invariant, detail)
