"""Finds the compiled modules of a state, and undoes what a warm-up does to them."""

import random
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy.random
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer_hooks.in_place import internals
from trainer_hooks.in_place.set_up.recording import MIB, size_of
from trainer_hooks.in_place.set_up.weights import Restored, storage_of
from trainer_hooks.internals import buffer_table, child_table, compiled_child, local_data
from trainer_hooks.state.encoding.rng import RandomState
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.snapshot.replicas import instances


class CompiledModules:
    """The modules that are compiled or have compiled parts, by names that all processes share."""

    def __init__(self, inventory: Inventory) -> None:
        self.callable: dict[str, nn.Module] = {}
        self.eager: dict[str, nn.Module] = {}  # all whose hooks run outside compiled code
        self.below_fsdp: set[str] = set()  # FSDP2 would take one that is called first for its root
        self._seen: dict[int, bool] = {}
        for name, root in _with_wrappers({entry.name: entry.obj for entry in inventory.modules}):
            self._visit(name, root, False)

    def _visit(self, name: str, module: nn.Module, is_below_fsdp: bool) -> bool:
        if id(module) not in self._seen:
            is_wanted = internals.dynamo.is_compiled(module)
            if not is_wanted or compiled_child(module):
                self.eager[name] = module
            for key, child in () if is_wanted else child_table(module).items():
                if child is not None:
                    is_below = is_below_fsdp or internals.dynamo.is_fully_sharded(module)
                    is_wanted |= self._visit(f"{name}.{key}", child, is_below)
            self._seen[id(module)] = is_wanted
            if is_wanted:
                self.callable[name] = module
                self.below_fsdp.update([name] if is_below_fsdp else [])
        return self._seen[id(module)]

    def script_hooks(self) -> Iterator[tuple[str, dict[int, Any], int]]:
        """Yields a name, the table and the key of each hook of the script's on `eager` modules."""
        for name, module in self.eager.items():
            for kind, table in enumerate(internals.dynamo.module_hooks(module)):
                for number, key in enumerate(_scripts(table)):
                    yield f"{name}/{kind}/{number}", table, key

    def has_compiled_hooks(self) -> bool:
        """Whether a hook of the script's is traced, so that it cannot be left out."""
        eager = set(map(id, self.eager.values()))
        parts = (p for m in self.callable.values() for p in m.modules() if id(p) not in eager)
        return any(
            _scripts(table) for part in parts for table in internals.dynamo.module_hooks(part)
        )


def _with_wrappers(roots: dict[str, nn.Module]) -> list[tuple[str, nn.Module]]:
    """Adds wrappers that the state leaves out, as `{"model": model}` may. Outer ones come first."""
    if not internals.dynamo.was_compile_called():
        return list(roots.items())
    kinds: tuple[type, ...] = (DistributedDataParallel, *internals.dynamo.compile_wrapper_types())
    wrappers = [m for m in instances(nn.Module) if isinstance(m, kinds) and hasattr(m, "training")]
    inside = {id(part) for root in roots.values() for part in root.modules()}
    found = list(roots.items())
    for name, inner in found:  # which grows
        for wrapper in wrappers:
            children = wrapper.children() if id(wrapper) not in inside else ()
            if any(child is inner for child in children):
                inside.add(id(wrapper))
                kind = "compile" if compiled_child(wrapper) else "DDP"
                found.append((f"{kind}({name})", wrapper))
    return found[::-1]


def _scripts(hooks: dict[int, Any]) -> list[int]:
    def package(hook: Any) -> str:
        hook = getattr(hook, "func", None) or getattr(hook, "hook", hook)
        return str(getattr(hook, "__module__", "")).partition(".")[0]

    return [key for key, hook in hooks.items() if package(hook) not in ("torch", "trainer_hooks")]


def replace_hook(stack: ExitStack, table: dict[int, Any], key: int, hook: Any) -> None:
    original, table[key] = table[key], hook
    stack.callback(lambda: key in table and table.update({key: original}))


@contextmanager
def left_unchanged(
    compiled: CompiledModules, steering: Collection[str], restored: Restored
) -> Iterator[None]:
    """Puts back generators, attributes, buffers and gradients, and mutes the script's hooks.

    The hooks in `steering` run, since what they return is part of the model. Large tensors
    that the restore overwrites are left to it.
    """
    parts = {id(p): p for module in compiled.callable.values() for p in module.modules()}
    with ExitStack() as stack:
        stack.callback(_set_random_state, RandomState.current())
        for part in parts.values():
            _keep_attributes(stack, part, restored)
        for parameter in {p for module in compiled.callable.values() for p in module.parameters()}:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            stack.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            parameter.grad = None
            for table in internals.dynamo.gradient_hooks(parameter):
                for key in _scripts(table):
                    replace_hook(stack, table, key, _mute)
        for name, table, key in compiled.script_hooks():
            if name not in steering:
                replace_hook(stack, table, key, _mute)
        yield


def _mute(*_: Any) -> None:
    pass


def _set_random_state(state: RandomState) -> None:
    torch.set_rng_state(state.cpu)
    if state.cuda is not None:
        torch.cuda.set_rng_state(state.cuda)
    random.setstate(state.python)
    numpy.random.set_state(state.numpy)


def _keep_attributes(stack: ExitStack, module: nn.Module, restored: Restored) -> None:
    if isinstance(module, DistributedDataParallel):  # The rest goes with its reducer, at the join.
        for flag in ("training", "require_backward_grad_sync", "require_forward_param_sync"):
            stack.callback(setattr, module, flag, getattr(module, flag))
        return
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):  # Its first call changes its class.
        stack.callback(setattr, module, "training", module.training)
        return
    attributes = vars(module)
    for value in (attributes, *attributes.values(), *buffer_table(module).values()):
        if type(value) in (dict, list, set):
            stack.callback(_refill, value, value.copy())
        elif isinstance(value, torch.Generator):
            stack.callback(value.set_state, value.get_state())
        elif isinstance(value, torch.Tensor) and not value.requires_grad:
            storage, local = storage_of(value), local_data(value)
            if storage is not None and (size_of([local]) <= MIB or not restored.holds(storage)):
                stack.callback(_put_back, local, local.to("cpu", copy=True))


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


def _put_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if not torch.equal(tensor.cpu(), values):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            (tensor if tensor.shape == values.shape else tensor.resize_(values.shape)).copy_(values)
