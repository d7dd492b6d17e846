"""Modules: keys without wrapper prefixes, and loading in place."""

import copy
import inspect
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from trainer_hooks import internals
from trainer_hooks.internals import buffer_table, child_table, is_dtensor, parameter_table
from trainer_hooks.state.encoding.values import Encoder, Node, Role, TensorRef, tensor_ref
from trainer_hooks.state.entries.entry import Entry, Load, Targets, Tree
from trainer_hooks.state.entries.modes import ModeChanges
from trainer_hooks.state.interface import StateError, blamed_on, require_same_keys


class ModuleView(NamedTuple):
    """A module's state_dict under canonical keys."""

    items: dict[str, Any]
    roles: dict[str, Role]  # of the items that are the module's own parameters and buffers
    parameters: dict[int, str]  # the first key of each, by id
    owners: dict[str, nn.Module]  # by canonical prefix, such as "layers.0."
    raw: dict[str, Any]  # as state_dict() gave it, in the order of `items`
    has_fabric: bool = False  # a wrapper of Fabric's is around it or in it
    modes: dict[str, bool] | None = None  # that training has changed, by prefix


class ModuleEntry(Entry):
    """An `nn.Module`. Its keys are canonical: the same without DDP, `torch.compile` or Fabric."""

    def __init__(self, name: str, obj: Any, per_rank: bool) -> None:
        super().__init__(name, obj, per_rank)
        self.modes = ModeChanges({prefix: part for _, prefix, part in _walk(_unwrap(obj), "", "")})

    @property
    def kind(self) -> str:
        return "module"

    def view(self) -> ModuleView:
        root = _unwrap(self.obj)
        prefixes: dict[str, str] = {}
        owners: dict[str, nn.Module] = {}
        has_fabric = internals.is_fabric_module(self.obj)
        for raw_prefix, prefix, module in _walk(root, "", ""):
            has_fabric = has_fabric or internals.is_fabric_module(module)
            self._require_supported(prefix, module)
            prefixes[raw_prefix], owners[prefix] = prefix, module
        with blamed_on(f"{self.name}.state_dict()"):
            raw = root.state_dict(keep_vars=True) if _takes_keep_vars(root) else root.state_dict()
        items = {_canonical(key, prefixes): value for key, value in raw.items()}
        if len(items) != len(raw):
            raise StateError(f"{self.name}: two keys differ only by a wrapper's prefix")
        # Only now: FSDP2 puts its sharded parameters back in a state_dict hook.
        by_id = _roles(self.obj)
        roles = {key: by_id[id(value)] for key, value in items.items() if id(value) in by_id}
        parameters = {
            id(items[key]): key for key in reversed(roles) if isinstance(items[key], nn.Parameter)
        }
        return ModuleView(
            items, roles, parameters, owners, raw, has_fabric, self.modes.current(owners)
        )

    def _require_supported(self, prefix: str, module: nn.Module) -> None:
        kind = type(module)
        if has_extra_state(module) and kind.set_extra_state is nn.Module.set_extra_state:
            problem = f"{kind.__name__} has get_extra_state() but no set_extra_state()"
            raise StateError(f"{self.name}.{prefix}".rstrip(".") + f": {problem}")

    def tree(self, view: ModuleView, trained: Collection[int]) -> Tree:
        encoder, nodes, ties = Encoder(), {}, {}
        for key, value in view.items.items():
            path, role = f"{self.name}.{key}", view.roles.get(key)
            if role is None:
                nodes[key] = encoder.encode(value, path)
                continue
            if role is Role.OTHER and id(value) in trained:
                role = Role.TRAINED
            nodes[key] = encoder.tensor(value, path, role)
            if (first := view.parameters.get(id(value), key)) != key:
                ties[key] = first
        modes = {"modes": view.modes} if view.modes else {}
        return Tree({"items": nodes, "ties": ties} | modes, encoder.leaves)

    def prepare_load(self, node: Node, view: ModuleView, targets: Targets) -> Load:
        nodes, ties = node["items"], node["ties"]
        unset = [key for key in nodes if key not in view.items and _is_unset_buffer(view, key)]
        require_same_keys(f"{self.name}.", nodes, [*view.items, *unset])
        values = copy.copy(view.raw)  # with its _metadata
        for raw_key, (key, current) in zip(view.raw, view.items.items(), strict=True):
            first, ref = view.parameters.get(id(current), key), tensor_ref(nodes[key])
            if first != key:
                if ties.get(key, key) != ties.get(first, first):
                    raise StateError(
                        f"{self.name}.{key} is tied to {self.name}.{first} in the script but not "
                        "in the checkpoint"
                    )
            elif ref is not None and key in view.roles and not _may_resize(current, ref):
                targets.in_place(ref, current)
                continue
            if first == key or nn.parameter.is_lazy(current):
                encoder = Encoder()
                with suppress(StateError):  # The present value is only a hint.
                    encoder.encode(current, f"{self.name}.{key}")
                values[raw_key] = targets.decode_like(nodes[key], encoder.leaves)
        created = {key: targets.decode_like(nodes[key], {}) for key in unset}

        def load() -> None:
            self._load(values, view)
            for key, tensor in created.items():
                prefix, name = split_key(key)
                setattr(view.owners[prefix], name, tensor)
            if targets.same_form:
                _restore_frozen(nodes, view)
                self.modes.load(view.owners, node.get("modes", {}))

        return load

    def _load(self, values: dict[str, Any], view: ModuleView) -> None:
        """Runs the module's own loading code. Copying a tensor onto itself costs nothing."""
        root = _unwrap(self.obj)
        with blamed_on(f"{self.name}.load_state_dict()"):
            if type(root).load_state_dict is not nn.Module.load_state_dict:
                root.load_state_dict(values)
                return
            # Not strict: a module may leave keys out of its state_dict, such as a frozen base.
            refused = root.load_state_dict(values, strict=False).unexpected_keys
        for key in refused:
            # A container cannot load the keys of a Fabric module in it, which are filled already.
            if not (view.has_fabric and key in view.raw and values[key] is view.raw[key]):
                raise StateError(f"{self.name} saves {key} but does not load it")


def _restore_frozen(nodes: dict[str, Node], view: ModuleView) -> None:
    """Sets each parameter's `requires_grad` as it was saved."""
    refs = {key: ref for key in view.parameters.values() if (ref := tensor_ref(nodes[key]))}
    # A script that freezes all of it does so to evaluate, once it has trained.
    if any(ref.requires_grad for ref in refs.values()):
        for key, ref in refs.items():
            if view.items[key].requires_grad != ref.requires_grad:
                view.items[key].requires_grad_(ref.requires_grad)


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def split_key(key: str) -> tuple[str, str]:
    prefix, dot, name = key.rpartition(".")
    return prefix + dot, name


def _may_resize(current: torch.Tensor, ref: TensorRef) -> bool:
    """Whether loading may change the tensor's shape, as in lazy modules and quantisation."""
    if nn.parameter.is_lazy(current):
        return True
    fixed = isinstance(current, nn.Parameter) or is_dtensor(current)
    return not fixed and current.dtype == ref.dtype and list(current.shape) != ref.shape


def _is_unset_buffer(view: ModuleView, key: str) -> bool:
    prefix, name = split_key(key)
    return prefix in view.owners and (name, None) in buffer_table(view.owners[prefix]).items()


def _wrapped_child(module: nn.Module) -> str | None:
    is_parallel = isinstance(module, DistributedDataParallel | DataParallel)
    if internals.is_fabric_module(module):
        return internals.FABRIC_WRAPPED
    return "module" if is_parallel else internals.compiled_child(module)


def _unwrap(module: nn.Module) -> nn.Module:
    while (child := _wrapped_child(module)) is not None:
        module = getattr(module, child)
    return module


def _walk(module: nn.Module, raw: str, prefix: str) -> Iterator[tuple[str, str, nn.Module]]:
    """Yields each module's prefix in the state_dict, its canonical prefix, and the module."""
    yield raw, prefix, module
    wrapped = _wrapped_child(module)
    for name, child in child_table(module).items():
        if child is None:
            continue
        # These wrappers remove their own prefixes. Fabric's other child is the same under DDP.
        if name == internals.CHECKPOINT_WRAPPED or name == wrapped == internals.FABRIC_WRAPPED:
            yield from _walk(child, raw, prefix)
        elif wrapped != internals.FABRIC_WRAPPED:
            canonical = prefix if name == wrapped else f"{prefix}{name}."
            yield from _walk(child, f"{raw}{name}.", canonical)


def _canonical(key: str, prefixes: dict[str, str]) -> str:
    prefix = split_key(key)[0]
    while prefix not in prefixes:
        prefix = split_key(prefix[:-1])[0]
    return prefixes[prefix] + key[len(prefix) :]


def _takes_keep_vars(module: nn.Module) -> bool:
    if type(module).state_dict is nn.Module.state_dict:
        return True
    parameters = inspect.signature(module.state_dict).parameters.values()
    return any(p.name == "keep_vars" or p.kind is p.VAR_KEYWORD for p in parameters)


def _roles(root: nn.Module) -> dict[int, Role]:
    """Returns the role of each parameter and buffer, by id."""
    roles: dict[int, Role] = {}
    for module in root.modules():  # parents first
        if isinstance(module, DistributedDataParallel) and module.broadcast_buffers:
            for name, tensor in module.module.named_buffers():
                if name not in module.parameters_to_ignore:
                    roles[id(tensor)] = Role.BROADCAST_BUFFER
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            roles[id(parameter_table(module).get("weight"))] = Role.RENORMED
        for parameter in parameter_table(module).values():
            roles.setdefault(id(parameter), Role.OTHER)
        for buffer in buffer_table(module).values():
            roles.setdefault(id(buffer), Role.BUFFER)
    roles.pop(id(None), None)
    return roles
