"""What a training script imports to be checkpointed, resized and resumed by `ftd run`.

The parts, of which each imports only those below it:

    transformers/, lightning/  each framework's `ElasticTrainer`, which only its users import
    run            `supervise`, and the loops of steps and epochs
    heartbeats     `heartbeat`, for a script that keeps its own checkpoints
    training_data  a framework's dataset, at a global batch that stays
    loop/          what happens at each step boundary
    in_place/      process groups that outlive their peers, which only `--in-place` imports
    links/         the sockets to the daemon and the launcher
    dataloaders    what a framework's `DataLoader` would train on
    loader         `ElasticLoader`, built from data/
    stream         `ElasticStream`, built from data/ too
    monitoring/    timing steps, and sampling a rank that has stalled
    state/         taking, rescuing and restoring snapshots
    data_source    what `Run` needs of a loader
    backward       hooks around the backward pass
    internals      every private name of torch or CPython that is used
"""

from typing import TYPE_CHECKING

from trainer_hooks import heartbeats as _heartbeats
from trainer_hooks import run as _run
from trainer_hooks.data_source import DataSource
from trainer_hooks.links import contact as _contact
from trainer_hooks.loader import ElasticLoader
from trainer_hooks.run import Run
from trainer_hooks.state import PerRank, StateError
from trainer_hooks.stream import ElasticStream

__all__ = [
    "DataSource",
    "ElasticLoader",
    "ElasticStream",
    "PerRank",
    "Run",
    "StateError",
    "heartbeat",
    "supervise",
]

if TYPE_CHECKING:
    from trainer_hooks.heartbeats import heartbeat
    from trainer_hooks.run import supervise
else:

    def __getattr__(name: str) -> object:
        # The fork server has preloaded this package, so only this shows that the script uses it.
        if name == "heartbeat":
            _heartbeats.announce()
            return _heartbeats.heartbeat
        if name != "supervise":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _contact.announce_hooks()
        _run.prepare_process()
        return _run.supervise

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
