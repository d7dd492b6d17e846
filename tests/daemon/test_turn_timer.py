"""Which messages get a job a turn at once."""

from types import SimpleNamespace

import pytest
import trio

from ftd.core.detection.progress import LocalTrainers
from ftd.daemon.turn_timer import TurnTimer
from ftd.protocol.job.facts import Failure, HostFacts
from ftd.protocol.job.launcher import Polled
from ftd.protocol.job.peers import Directive
from ftd.protocol.job.progress import Progress, StepBarrier

RUNNING, ROUTINE = HostFacts(trainers="running"), [Progress(1), Progress(2)]


@pytest.mark.parametrize(
    ("messages", "step_s", "idle_s", "directive", "wait_s"),
    [
        ([], 60, 0, Directive(1), 0.5),
        ([], 1, 1.6, Directive(1), 0.3),  # when it would stall
        ([], 1, 5, Directive(1), 0.25),
        (ROUTINE, 60, 0, Directive(1), 1 / 3),
        (ROUTINE, 0.06, 0, Directive(1), 0.02),
        (ROUTINE, 1, 5, Directive(1), 0),
        (ROUTINE, 60, 0, Directive(1, barrier=StepBarrier("h")), 0),
        (ROUTINE, 60, 0, Directive(1, stop="rescue"), 0),
        ([Progress(1), Progress(2, stop_at=3)], 60, 0, Directive(1), 0),
        ([HostFacts(), HostFacts(failure=Failure("signal", 0, "killed"))], 60, 0, Directive(1), 0),
        ([Directive(1), Directive(1, stop="quit")], 60, 0, Directive(1), 0),
        ([Polled(), Polled()], 60, 0, Directive(1), 0),
    ],
)
async def test_only_routine_in_a_calm_job_waits(
    autojump_clock, messages, step_s, idle_s, directive, wait_s
):
    now = trio.current_time()
    local = LocalTrainers(1, now - 100)
    local.heard(0, Progress(1, step_s), now - idle_s)
    local.update(RUNNING, None)
    timer = TurnTimer(SimpleNamespace(local=local, facts=RUNNING, directive=directive, tick=0.25))
    timer.begin_turn()
    for message in messages:
        timer.begin_turn()
        timer.heard("source", message, now)
    with timer.rest():
        await trio.sleep_forever()
    assert trio.current_time() - now == pytest.approx(wait_s)
