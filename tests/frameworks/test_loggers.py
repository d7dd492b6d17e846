"""The frameworks' loggers are flushed before a trainer is killed."""

import csv

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.protocol.test_open_files import run

SCRIPT = """
from lightning.fabric.loggers import CSVLogger as FabricLogger
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

closed = SummaryWriter("closed")
kept = closed.file_writer
closed.close()
writer = SummaryWriter("board", max_queue=1000)
kinds = {"fabric": FabricLogger, "csv": CSVLogger, "tb": TensorBoardLogger}
loggers = [kind(".", name, version=0) for name, kind in kinds.items()]
for step in range(50):
    writer.add_scalar("loss", step, step)
    for logger in loggers:
        logger.log_metrics({"loss": step}, step)
flush_outputs(30, closing=True)
"""


def test_tensorboard_and_lightning_lose_no_row(tmp_path):
    assert "ftd:" not in run(tmp_path, SCRIPT)
    for name in ("fabric", "csv"):
        with (tmp_path / name / "version_0/metrics.csv").open() as file:
            assert [int(row["step"]) for row in csv.DictReader(file)] == [*range(50)]
    for name in ("board", "tb/version_0"):
        events = EventAccumulator(str(tmp_path / name)).Reload()
        assert [event.step for event in events.Scalars("loss")] == [*range(50)]
