"""`begin_step` and `end_step`, and data sources of the script's own, unsupervised."""

import pytest
import torch

from trainer_hooks import ElasticLoader, supervise

pytestmark = pytest.mark.filterwarnings("ignore:training unsupervised")


class Countdown:
    """A data source with three steps in an epoch."""

    def __init__(self):
        self.steps, self.is_closed = 0, False

    @property
    def epoch(self):
        return self.steps // 3

    def micro_batches(self):
        return [(torch.tensor([self.steps]), 1.0)]

    def advance(self):
        self.steps += 1

    def skip_to(self, epoch):
        left, self.steps = self.steps % 3, 3 * epoch
        return left

    def close(self):
        self.is_closed = True

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def samples(run):
    return run.step, [batch.tolist() for batch, _ in run.micro_batches()]


@pytest.mark.parametrize("source", [Countdown, lambda: ElasticLoader(range(10), 4, 2)])
@pytest.mark.parametrize("limit", [{"total": 5}, {"epochs": 2}])
def test_begin_step_is_false_where_steps_would_end(source, limit):
    with supervise({"data": source()}) as run:
        expected = [samples(run) for _ in run.steps(**limit)]
    seen = []
    with supervise({"data": source()}) as run:
        while run.begin_step(**limit):
            seen.append(samples(run))
            run.end_step()
    assert seen == expected and len(seen) == limit.get("total", 6)


def test_with_no_count_it_ends_with_the_epoch_or_at_a_stop():
    source, seen = Countdown(), []
    with supervise({"data": source}) as run:
        for epoch in run.epochs(2):
            while run.begin_step():
                seen.append((epoch, run.step))
                run.end_step()
        while run.begin_step():
            if run.step == 9:
                run.stop()
            run.end_step()
        assert run.stopped and not run.begin_step()
    assert seen == [(0, 0), (0, 1), (0, 2), (1, 3), (1, 4), (1, 5)]
    assert (run.step, source.steps, source.is_closed) == (10, 10, True)


def test_calls_out_of_turn_are_refused():
    run = supervise({})
    with pytest.raises(RuntimeError, match=r"call begin_step\(\) inside"):
        run.begin_step()
    with run:
        with pytest.raises(RuntimeError, match="once after each begin_step"):
            run.end_step()
        assert run.begin_step()
        with pytest.raises(RuntimeError, match="step 0 has begun already"):
            run.begin_step()
        run.end_step()
        for _ in run.steps(2):
            with pytest.raises(RuntimeError, match="once after each begin_step"):
                run.end_step()
            with pytest.raises(RuntimeError, match="step 1 has begun already"):
                run.begin_step()


def test_an_object_that_only_forwards_to_a_loader_is_left_for_its_script_to_advance():
    class Forwarding:
        def __init__(self):
            self.inner = Countdown()

        def __getattr__(self, name):
            return getattr(self.inner, name)

    data = Forwarding()
    with supervise({"data": data}) as run:
        for _ in run.steps(2):
            with pytest.raises(ValueError, match="data would be one if its class had micro_b"):
                run.micro_batches()
            data.advance()
    assert data.steps == 2
