"""What a training script imports to be checkpointed, resized and resumed by `ftd run`."""

from trainer_hooks.loader import ElasticLoader
from trainer_hooks.run import Run, supervise
from trainer_hooks.state import PerRank, StateError

__all__ = ["ElasticLoader", "PerRank", "Run", "StateError", "supervise"]
