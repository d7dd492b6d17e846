"""A file to which every trainer appends its finished steps, for an onlooker to follow."""

import os
import time
from pathlib import Path

import msgspec


class Step(msgspec.Struct, frozen=True):
    number: int  # steps finished, this one included
    time: float
    host: str
    pid: int
    rank: int
    world_size: int
    loss: float  # this rank's part: the mean over ranks is the global batch's


class Change(msgspec.Struct, frozen=True):
    """The handover from one set of trainers to the next."""

    last: Step
    first: Step
    kept: list[Step]  # a step of each host that trains on in the process that it had
    restarted: list[Step]  # and of each that trains on in another

    @property
    def steps_redone(self) -> int:
        return max(0, self.last.number - self.first.number + 1)

    @property
    def pause_s(self) -> float:
        return self.first.time - self.last.time


def record_step(path: Path, number: int, host: str, loss: float) -> None:
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    step = Step(number, time.time(), host, os.getpid(), rank, world_size, loss)
    with path.open("ab", buffering=0) as journal:  # one write, so lines never interleave
        journal.write(msgspec.json.encode(step) + b"\n")


class Journal:
    """Reads the file as it grows. `steps` has what `refresh` has read so far."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.steps: list[Step] = []
        self._offset = 0
        path.touch()

    def refresh(self) -> None:
        with self.path.open("rb") as journal:
            journal.seek(self._offset)
            whole_lines, newline, _ = journal.read().rpartition(b"\n")
        self._offset += len(whole_lines) + len(newline)
        self.steps += msgspec.json.Decoder(Step).decode_lines(whole_lines)

    def steady_world(self, size: int, steps: int) -> list[Step]:
        """Each rank's newest step, if `size` trainers have run the last `steps` steps together."""
        recent = self.steps[-size * steps :]
        trainers = {step.pid: step for step in recent}
        if len(recent) < size * steps or len(trainers) != size:
            return []
        if any(step.world_size != size for step in recent):
            return []
        return sorted(trainers.values(), key=lambda step: step.rank)

    def change_from(self, world: list[Step]) -> Change | None:
        """Returns the handover once each rank of another size than `world` has finished a step."""
        pids, since = {step.host: step.pid for step in world}, min(step.time for step in world)
        later = [step for step in self.steps if step.time >= since]
        new = [step for step in later if step.world_size != len(world)]
        if not new or len(hosts := {step.host: step for step in new}) < new[0].world_size:
            return None
        old = (s for s in later if s.world_size == len(world) and s.pid == pids.get(s.host))
        stayed = [hosts[name] for name in sorted(hosts.keys() & pids.keys())]
        return Change(
            last=max(old, key=lambda step: (step.number, step.time)),
            first=new[0],
            kept=[step for step in stayed if step.pid == pids[step.host]],
            restarted=[step for step in stayed if step.pid != pids[step.host]],
        )
