"""`heartbeat()` where no launcher is, and how the end of its loop is found."""

import sys
import threading

import numpy as np
import pytest
import torch

from trainer_hooks import supervise
from trainer_hooks.heartbeats import Heartbeat
from trainer_hooks.loop import claims
from trainer_hooks.monitoring.loop_watch import LoopWatch


@pytest.fixture(autouse=True)
def outside_any_block():
    claims.release()


def test_without_a_launcher_it_is_false_and_warns_once():
    heartbeat = Heartbeat()
    steps = [7, np.int32(8), torch.tensor(9), torch.tensor([10.0]), 3, -1]
    with pytest.warns(UserWarning, match="ftd run") as warned, heartbeat.phase("eval"):
        assert [heartbeat(step) for step in steps] == [False] * len(steps)
    assert [warning.filename for warning in warned] == [__file__]


@pytest.mark.parametrize("step", [None, "3", True, 0.5, float("nan"), 2**70, torch.ones(2)])
def test_a_step_that_is_no_whole_number_is_refused(step):
    with pytest.raises(ValueError, match="needs the step as a whole number"):
        Heartbeat()(step)


@pytest.mark.filterwarnings("ignore:training unsupervised")
def test_it_is_refused_inside_supervise():
    heartbeat = Heartbeat()
    with supervise({"progress": {}}), pytest.raises(RuntimeError, match="not both"):
        heartbeat(0)
    assert heartbeat(0) is False


def run_alone(function):
    """Runs on a new thread, which pytest's own loops do not surround."""
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_the_loop_has_ended_only_once_every_loop_around_the_call_has():
    watch, has_ended = LoopWatch(0), {}

    def look(place):
        has_ended[place] = watch.has_ended()

    def run_callbacks():
        for _ in range(2):
            watch.note(sys._getframe())

    def train():
        watch.note(sys._getframe())
        look("after a call outside any loop")
        epoch = 0
        while epoch < 2:
            match epoch:
                case _:
                    for _ in range(2):
                        run_callbacks()
                        look("in a step")
            look("between epochs")
            epoch += 1
        look("after the loop")
        for _ in range(1):
            look("in a later loop")

    run_alone(train)
    assert has_ended == {
        "after a call outside any loop": False,
        "in a step": False,
        "between epochs": False,
        "after the loop": True,
        "in a later loop": True,
    }
