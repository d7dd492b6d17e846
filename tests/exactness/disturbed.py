"""The script under real `ftd run` processes, through the planned fault."""

import os
import pickle
import signal
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tests.cli.support import ROOT, status_at
from tests.e2e.cluster import Cluster
from tests.e2e.signalling import signal_launchers
from tests.exactness.dumps import read_dumps
from tests.exactness.tripwire import REACHED, RELEASED
from tests.exactness.undisturbed import ON_LOOPBACK

STOPPED = 75
STARTS = 3
SNAPSHOT_PATIENCE_S = 1.5


@dataclass(frozen=True)
class Outcome:
    codes: set[int]  # of the launchers that stayed to the end
    console: list[str]
    causes: set[str]
    snapshot_step: int  # of one that was complete before the fault, or -1
    restored_step: int | None
    dumps: list[dict]  # none unless the job finished


def run_disturbed(plan, folder):
    """A job that may shrink may also begin without a host that is slow to start: then try again."""
    for number in range(STARTS):
        place = folder / f"disturbed{number}"
        place.mkdir()
        (place / "plan.pickle").write_bytes(pickle.dumps(plan))
        with closing(Job(plan, place)) as job:
            if job.begins_whole():
                return job.run()
    raise AssertionError(f"the job began without one of its hosts {STARTS} times")


class Job(Cluster):
    def __init__(self, plan, folder):
        super().__init__(folder)
        self.plan, self.script = plan, Path(__file__).with_name("script.py")
        self.names = "abc"[: len(plan.hosts)]
        self.chosen = self.names[plan.host]
        path = os.pathsep.join(filter(None, [str(ROOT), self.env.get("PYTHONPATH")]))
        self.env.update(ON_LOOPBACK, PYTHONPATH=path, XDG_STATE_HOME=str(folder / "notes"))

    def begins_whole(self):
        plan, count = self.plan, len(self.names)
        least, most = count - (plan.fault in ("lose", "leave")), count + (plan.fault == "join")
        self._open(f"{least}:{most}", self.names, plan.hosts)
        self._await(self._training, "the first generation")
        return len(self._training()[0]["members"]) == count

    def _training(self):
        return [body for body in self.records("generation") if body["training"]]

    def run(self):
        plan, snapshot_step, before = self.plan, -1, None
        if plan.fault:
            self._await((self.folder / REACHED).exists, "the point of the fault")
            snapshot_step = self._await_snapshot()
            before = len(self._training())
            getattr(self, f"_{plan.fault}")()
        codes = set(self.exit_codes().values())
        later = self._training()[before:] if plan.fault else []
        assert later or not plan.fault or codes != {0}, "the job ended before the fault took effect"
        bodies = [*self.records("generation"), *self.records("noticed"), *self.records("ended")]
        return Outcome(
            codes=codes,
            console=self.logs().splitlines(),
            causes={cause["kind"] for body in bodies for cause in body["causes"]},
            snapshot_step=snapshot_step,
            restored_step=_start_step(later[0]) if later else None,
            dumps=read_dumps(self.folder / "supervised", plan.last_size) if codes == {0} else [],
        )

    def _open(self, nnodes, names, hosts):
        # A rank that is held for the fault is neither hung nor slow.
        self.configure("--nnodes", nnodes, "--hang-timeout", "off", "--straggler-action", "warn")
        for name, ranks in zip(names, hosts, strict=False):
            self._add(name, ranks)

    def _add(self, name, ranks):
        self.start(name, options=["--nproc-per-node", str(ranks)])

    def _await(self, condition, what):
        def met():
            gone = [name for name, each in self.launchers.items() if each.poll() is not None]
            assert not gone, f"{gone[0]} exited before {what}{self.logs()}"
            return condition()

        self.wait(met, what, poll_s=0.02)

    def _status(self, field):
        """As the coordinator has it."""
        status = status_at(self.socket(self.names[0]))
        return getattr(status.jobs[0], field) if status and status.jobs else None

    def _await_snapshot(self):
        """A restart from scratch would prove little. But none need come with gradients pending."""
        give_up = time.monotonic() + SNAPSHOT_PATIENCE_S
        self._await(
            lambda: self._status("snapshot_step") or time.monotonic() > give_up, "a snapshot"
        )
        step = self._status("snapshot_step")
        return -1 if step is None else step

    def _release(self):
        (self.folder / RELEASED).touch()

    def _release_into_the_flush(self):
        self._await(lambda: self._status("phase") not in (None, "running"), "the flush")
        self._release()

    # Faults

    def _crash(self):
        self._release()

    def _replace(self):
        self.kill(self.chosen)
        self._add("x", self.plan.hosts[self.plan.host])

    def _spare(self):
        self._add("x", self.plan.hosts[self.plan.host])
        self._await(lambda: "waiting as a spare" in self.output("x"), "the spare's arrival")
        self.kill(self.chosen)

    def _lose(self):
        self.kill(self.chosen)

    def _leave(self):
        signal_launchers(self, [self.chosen], signal.SIGTERM)
        self._release_into_the_flush()
        leaver = self.launchers.pop(self.chosen)
        self.wait(lambda: leaver.poll() is not None, f"{self.chosen} to leave")

    def _join(self):
        self._add("x", 1)
        self._release_into_the_flush()

    def _rerun(self):
        signal_launchers(self, self.names, signal.SIGTERM)
        self._release_into_the_flush()
        codes = self.exit_codes()
        assert set(codes.values()) == {STOPPED}, f"SIGTERM led to {codes}{self.logs()}"
        self._open(len(self.plan.later_hosts), "xyz", self.plan.later_hosts)


def _start_step(generation):
    restore = generation.get("restore")
    return restore["snapshot"]["step"] if restore else 0
