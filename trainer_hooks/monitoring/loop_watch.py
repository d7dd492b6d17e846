"""Tells from the stack when a script has left the loop that calls `heartbeat()`.

Nothing else marks the last step, and what follows it, such as an upload, would pass for a hang.
"""

import ast
import linecache
import threading
import warnings
from contextlib import suppress
from functools import lru_cache
from types import FrameType

from trainer_hooks import internals
from trainer_hooks.monitoring.breaker import CircuitBreaker


class LoopWatch:
    """Call `note` on the training thread at each heartbeat, and `has_ended` from any thread."""

    def __init__(self, rank: int) -> None:
        self._thread = threading.get_ident()
        self._loops: dict[tuple[str, str], range] = {}  # lines, by file and function
        breaker = CircuitBreaker(rank, "may take long work after its loop for a hang")
        self.note = breaker.guard(self._note, None)
        self.has_ended = breaker.guard(self._has_ended, False)

    def _note(self, caller: FrameType) -> None:
        """Notes the loops around the call, in its own function and in those that led to it."""
        self._thread = threading.get_ident()
        self._loops = {
            (file, function): lines
            for file, line, function in internals.call_stack(caller)
            if (lines := _loop_around(file, line))
        }

    def _has_ended(self) -> bool:
        """Whether the thread is in none of those loops. False if no source showed any."""
        stack = internals.call_stack(internals.current_frames().get(self._thread))
        # Line 0 stands for an instruction without a line, which may be anywhere.
        return bool(self._loops) and not any(
            not line or line in self._loops.get((file, function), ())
            for file, line, function in stack
        )


@lru_cache(maxsize=1024)
def _loop_around(file: str, line: int) -> range:
    """Returns the lines of the function's outermost loop around `line`, or no lines."""
    node: ast.AST = _parsed(file)
    found = range(0)
    while inner := next((n for n in ast.iter_child_nodes(node) if _spans(n, line)), None):
        node = inner
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            found = range(0)
        elif isinstance(node, ast.For | ast.AsyncFor | ast.While) and not found:
            lines = range(node.lineno, (node.body[-1].end_lineno or line) + 1)
            found = lines if line in lines else found
    return found


@lru_cache(maxsize=1)
def _parsed(file: str) -> ast.Module:
    # The import has shown the warnings.
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.parse("")


def _spans(node: ast.AST, line: int) -> bool:
    if not hasattr(node, "lineno"):  # such as a `case`, which only its parts place
        return any(_spans(child, line) for child in ast.iter_child_nodes(node))
    return bool(node.lineno <= line <= getattr(node, "end_lineno", 0))
