"""What each trainer runs, and where."""

import os
from dataclasses import dataclass
from string import Template

from ftd.protocol.forkserver import ScriptKind


@dataclass(frozen=True)
class UserScript:
    kind: ScriptKind
    words: tuple[str, ...]  # a path or a module, and its arguments; of a program, only those
    program: str = ""

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.words if self.program else self.words[1:]

    def command(self, local_rank: int) -> tuple[bytes, ...]:
        words = [Template(word).safe_substitute(local_rank=local_rank) for word in self.words]
        return tuple(map(os.fsencode, [self.program, *words] if self.program else words))


@dataclass(frozen=True)
class Placement:
    """By local rank, or empty."""

    devices: tuple[str, ...] = ()  # the one GPU that it may see
    cpus: tuple[tuple[int, ...], ...] = ()
