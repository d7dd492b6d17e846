"""What scripts keep beside the model: scores, counters, averages and logs."""

import math

import torch

from trainer_hooks import PerRank

BANK_ELEMENTS = 140_000  # over 1 MiB of float64


class Record:
    def __init__(self, **values):
        vars(self).update(values)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Extras:
    """All are kept up, but only those that the habits name are in the state."""

    def __init__(self, habits, rank, parameters):
        self.habits, self.rank, self.parameters = habits, rank, parameters
        self.board = {"best": math.inf, "saves": 0, "begun": 0, "ended": []}
        self.keeper = Record(best=math.inf, saves=0)
        self.tally, self.own_tally = Record(count=rank), Record(count=rank)
        self.late_tally = Record(count=0)
        self.diary = Record(lines=[])  # an entry on rank 0 only
        self.ema = Record(shadow=[parameter.detach().clone() for parameter in parameters])
        self.trail = Record(steps=[], squares=torch.zeros(0))
        self.bank = Record(rows=torch.zeros(BANK_ELEMENTS) + rank * (habits.bank == "differs"))

    def held(self):
        names = [*self.habits.extras, *["bank"] * bool(self.habits.bank)]
        return {name: getattr(self, name) for name in names if name != "diary" or self.rank == 0}

    def entries(self):
        return {
            name: PerRank(entry) if name == "own_tally" else entry
            for name, entry in self.held().items()
        }

    @torch.no_grad()
    def on_step(self, step):
        late = self.rank * (step >= self.habits.turn)
        self.tally.count += self.rank + 1
        self.own_tally.count += self.rank + 1
        self.late_tally.count += late + 1
        self.diary.lines.append(f"step {step}")
        for shadow, parameter in zip(self.ema.shadow, self.parameters, strict=True):
            shadow.mul_(0.9).add_(parameter, alpha=0.1)
        self.trail.steps.append(step)
        self.trail.squares = torch.cat([self.trail.squares, torch.tensor([step**2.0])])
        # One element, so that a comparison of samples would miss it.
        self.bank.rows[1 + step * 5003] += 1 + late * (self.habits.bank == "differs_later")

    def on_epoch_start(self):
        self.board["begun"] += 1

    def on_epoch_end(self, epoch, score):
        self.board["ended"].append(epoch)
        if self.rank == 0:
            for record in (self.board, vars(self.keeper)):
                record["best"] = min(record["best"], score)
                record["saves"] += 1
