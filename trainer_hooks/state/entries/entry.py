"""What all entries of the state have in common, and the entry for an object of any type."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler

from trainer_hooks.data_source import is_data_source
from trainer_hooks.internals import is_dtensor
from trainer_hooks.state.encoding.values import Encoder, Leaf, Node, TensorRef, decode
from trainer_hooks.state.entries.dummy_step import dummy_step_undone
from trainer_hooks.state.interface import StateError, blamed_on
from trainer_hooks.state.tensors.shards import empty_beside

Load = Callable[[], None]


class Tree(NamedTuple):
    """An entry's encoded values, and the live tensors that they refer to."""

    node: Node
    leaves: dict[str, Leaf]


class Targets(NamedTuple):
    """Where an entry names the tensors that a restore is to fill, before its `Load` runs."""

    request: Callable[[str, torch.Tensor], None]
    saved_sharded: bool
    dtensors: Sequence[torch.Tensor]  # that the script has
    # Whether the script built the entry as the saving one did, so that training made any change
    # to its parameter groups or to what is frozen. None if the snapshot does not say.
    same_form: bool | None
    keeps_options: bool = False  # an optimizer's param_groups stay as they are

    def in_place(self, ref: TensorRef, tensor: torch.Tensor) -> None:
        """Asks for one of the script's own tensors to be filled."""
        require_match(ref, tensor)
        self.request(ref.key, tensor)

    def new_tensor(
        self, ref: TensorRef, like: torch.Tensor | None = None, device: torch.device | None = None
    ) -> torch.Tensor:
        """Asks for a new tensor to be filled, sharded and laid out as `like` where that applies."""
        if is_dtensor(like):
            tensor = empty_beside(ref.key, like, ref.shape, ref.dtype)
        elif like is not None and list(like.shape) == ref.shape:
            tensor = torch.empty_like(like, dtype=ref.dtype, device=device or _device(ref))
        else:
            tensor = torch.empty(ref.shape, dtype=ref.dtype, device=device or _device(ref))
        self.request(ref.key, tensor)
        return tensor

    def decode_like(self, node: Node, current: dict[str, Leaf]) -> Any:
        """Decodes a value into new tensors, each sharded like the `current` one of its key."""

        def allocate(ref: TensorRef) -> torch.Tensor:
            like = current[ref.key].tensor if ref.key in current else None
            if is_dtensor(like):
                require_match(ref, like)
            elif like is None and ref.distributed and self.dtensors:
                like = self._sharded_like(ref)
            return self.new_tensor(ref, like)

        return decode(node, allocate)

    def _sharded_like(self, ref: TensorRef) -> torch.Tensor:
        """Returns a DTensor of the script's to take the sharding from.

        What a script makes later, such as moments or an average, is sharded like its parameters.
        """
        alike = [t for t in self.dtensors if is_dtensor(t) and list(t.shape) == ref.shape]
        if len({(tensor.device_mesh, tensor.placements) for tensor in alike}) != 1:
            raise StateError(
                f"{ref.key} was saved as a DTensor, and the script has none there to say how to "
                "shard it; create it before the restore"
            )
        return alike[0]


def _device(ref: TensorRef) -> torch.device:
    # Without an index, since ranks move between devices.
    absent = ref.device_type == "cuda" and not torch.cuda.is_available()
    return torch.device("cpu" if absent else ref.device_type)


def require_match(ref: TensorRef, tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise StateError(f"{ref.key} is on the meta device; materialise it before the restore")
    for what, saved, current in [
        ("shape", ref.shape, list(tensor.shape)),
        ("dtype", ref.dtype, tensor.dtype),
    ]:
        if saved != current:
            raise StateError(
                f"{ref.key} has {what} {current} in the script but {saved} in the checkpoint"
            )


def attribute(obj: object, name: str) -> Any:
    """Returns an attribute of the script's object, or None if it is missing or it raises."""
    try:
        return getattr(obj, name)
    except Exception:
        return None


class Entry:
    """One item of the `state` dict.

    Each subclass has `tree`, which encodes it, and `prepare_load`, which names the tensors to fill
    and returns a function that loads the rest.
    """

    is_scripted = False  # of a type that the script defines, so ftd cannot know what changes it

    def __init__(self, name: str, obj: Any, per_rank: bool) -> None:
        self.name, self.obj, self.per_rank = name, obj, per_rank

    @property
    def kind(self) -> str:
        """The name of its type, which must be the same in the script and in the checkpoint."""
        # A scheduler would accept the state of any other, and then misread it.
        return type(self.obj).__name__ if isinstance(self.obj, LRScheduler) else "object"

    @property
    def real_kind(self) -> str:
        """The `kind` that it would have without its wrappers, which a script may add or drop."""
        return self.kind

    def view(self) -> Any:
        """Returns what `tree` encodes. It refers to the live tensors."""
        return self.state_dict()

    def state_dict(self) -> Any:
        with blamed_on(f"{self.name}.state_dict()"):
            return self.obj.state_dict()

    def load_state_dict(self, value: Any) -> None:
        with blamed_on(f"{self.name}.load_state_dict()"):
            self.obj.load_state_dict(value)


class ObjectEntry(Entry):
    """Any object with `state_dict` and `load_state_dict`, such as a scheduler or a loader."""

    def __init__(self, name: str, obj: Any, per_rank: bool) -> None:
        super().__init__(name, obj, per_rank)
        is_known = type(obj).__module__.startswith("trainer_hooks.") and (
            is_data_source(obj) or getattr(obj, "is_same_on_all_ranks", False)
        )
        self.is_scripted = not (is_known or isinstance(obj, LRScheduler | torch.amp.GradScaler))

    def state_dict(self) -> Any:
        if not self.is_scripted:
            return super().state_dict()
        with dummy_step_undone():
            return super().state_dict()

    def tree(self, value: Any) -> Tree:
        encoder = Encoder()
        return Tree(encoder.encode(value, self.name), encoder.leaves)

    def current_leaves(self) -> dict[str, Leaf]:
        try:
            return self.tree(self.state_dict()).leaves
        except StateError:  # Some objects have no state to give until they are used or loaded.
            return {}

    def prepare_load(self, node: Node, current: dict[str, Leaf], targets: Targets) -> Load:
        value = targets.decode_like(node, current)
        return lambda: self.load_state_dict(value)
