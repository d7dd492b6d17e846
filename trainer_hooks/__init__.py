"""What a training script imports to be checkpointed, resized and resumed by `ftd run`."""

from typing import TYPE_CHECKING

from trainer_hooks import contact as _contact
from trainer_hooks import run as _run
from trainer_hooks.loader import ElasticLoader
from trainer_hooks.run import Run
from trainer_hooks.state import PerRank, StateError

__all__ = ["ElasticLoader", "PerRank", "Run", "StateError", "supervise"]

if TYPE_CHECKING:
    from trainer_hooks.run import supervise
else:

    def __getattr__(name: str) -> object:
        # The warm parent has loaded this package, so only this shows that the script imports it.
        if name != "supervise":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _contact.announce_hooks()
        return _run.supervise

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
