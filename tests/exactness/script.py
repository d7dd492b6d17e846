"""The training script, which takes its habits from the plan in the folder that it is given."""

import pickle
import random
import sys
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

from tests.exactness.dumps import write_dump
from tests.exactness.extras import Extras
from tests.exactness.habits import EPOCH_STEPS, EPOCHS, STEPS
from tests.exactness.learner import Learner
from tests.exactness.tripwire import Tripwire
from trainer_hooks import ElasticLoader, supervise

GLOBAL_BATCH = 12  # divides evenly at each size, so that BatchNorm never sees a lone sample
SEED = {"torch": torch.manual_seed, "python": random.seed, "numpy": numpy.random.seed}
# Python's and NumPy's Gaussians come in pairs, and the spare is part of their state.
DRAW = {
    "torch": lambda: torch.randn(()).item(),
    "python": lambda: random.gauss(0, 1),
    "numpy": lambda: numpy.random.randn(),
}


class Script:
    def __init__(self, habits, trip):
        self.habits, self.trip, rank = habits, trip, dist.get_rank()
        self.learner = Learner(habits)
        self.extras = Extras(habits, rank, self.learner.parameters)
        torch.manual_seed(99)
        x = torch.randn(GLOBAL_BATCH * EPOCH_STEPS, 4)
        self.data = TensorDataset(x, (x @ torch.randn(4, 3)).sin())
        self.loader = ElasticLoader(self.data, GLOBAL_BATCH, 2 if habits.micro_batches else None)
        for generator, seed in SEED.items():
            seed(100 + habits.stream(generator, rank))

    def train(self):
        habits = self.habits
        state = {**self.learner.entries(), **self.extras.entries(), "feed": self.loader}
        with supervise(state, snapshot_every=habits.snapshot_every, rescue=habits.rescue) as run:
            if habits.loop == "steps":
                self._one_loop(run)
            else:
                self._nested_loops(run)
        return run.step

    def _one_loop(self, run):
        for step in run.steps(STEPS):
            if step % EPOCH_STEPS == 0:
                self._start_epoch()
            self._step(run, step)
            if (step + 1) % EPOCH_STEPS == 0:
                self._end_epoch(run, step // EPOCH_STEPS)

    def _nested_loops(self, run):
        legacy = self.habits.loop != "epochs"
        first = self.loader.epoch if self.habits.loop == "legacy_resume" else 0
        for epoch in range(first, EPOCHS) if legacy else run.epochs(EPOCHS):
            self._start_epoch()
            for step in run.steps(epochs=epoch + 1) if legacy else run.steps():
                self._step(run, step)
            self._end_epoch(run, epoch)

    def _step(self, run, step):
        self.learner.begin_step(step)
        if self.habits.extras_at_top:
            self.extras.on_step(step)
        draws = self._draw()
        self.trip("step", step)
        noise = 1 + 0.1 * sum(draws[generator] for generator in self.habits.felt)
        self.learner.backward(step, run.micro_batches(), noise)
        self.learner.update(step)
        self.trip("update", step)
        self.learner.end_step(step)
        if not self.habits.extras_at_top:
            self.extras.on_step(step)

    def _draw(self):
        return {generator: DRAW[generator]() for generator in self.habits.drawn}

    def _start_epoch(self):
        self.extras.on_epoch_start()
        if self.habits.epoch_draws:
            self._draw()
        if self.habits.decays_by_hand:
            for group in self.learner.optimizer.param_groups:
                group["lr"] *= 0.9

    def _end_epoch(self, run, epoch):
        with run.phase("eval"):
            loss = self.learner.loss_on(*self.data[:GLOBAL_BATCH])
            if self.habits.epoch_draws:
                self._draw()
            self.trip("validation", (epoch + 1) * EPOCH_STEPS - 1)
            score = self.learner.mean(loss).item()
        self.extras.on_epoch_end(epoch, score)
        if self.habits.scheduler == "epoch":
            self.learner.scheduler.step()
        elif self.habits.scheduler == "plateau":
            self.learner.scheduler.step(score)


def main(habits, folder, trip=lambda point, step: None, **meeting):
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo", **meeting)
    script = Script(habits, trip)
    steps = script.train()
    write_dump(folder, script, steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    plan = pickle.loads((folder / "plan.pickle").read_bytes())
    main(plan.habits, folder / "supervised", Tripwire(plan, folder))
