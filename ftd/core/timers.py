"""For how long named conditions have held without a break."""


class ConditionTimers:
    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def __contains__(self, condition: str) -> bool:
        return condition in self._since

    def lasted(self, condition: str, holds: bool, now: float) -> float:
        """Notes whether the condition holds now. The answer is negative if it does not."""
        if not holds:
            self._since.pop(condition, None)
            return -1
        return now - self._since.setdefault(condition, now)

    def length(self, condition: str, now: float) -> float:
        return now - self._since.get(condition, now)

    def clear(self) -> None:
        self._since.clear()
