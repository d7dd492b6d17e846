"""Has a standby compile before it joins, so that the job does not wait for that.

A member notes how its first step calls the compiled modules. A standby makes the same calls,
forward and backward, and puts back whatever they changed. None of the script's loop runs.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer_hooks.in_place import internals
from trainer_hooks.in_place.internals.dynamo import graphs_compiled
from trainer_hooks.in_place.set_up.arguments import (
    Indescribable,
    describe,
    dtype_named,
    make,
    name_of,
    tensors_in,
)
from trainer_hooks.in_place.set_up.compiled_modules import (
    CompiledModules,
    left_unchanged,
    replace_hook,
)
from trainer_hooks.in_place.set_up.recording import KIB, MIB, Call, Recording, bytes_of, size_of
from trainer_hooks.in_place.set_up.weights import Restored
from trainer_hooks.internals import in_backward
from trainer_hooks.state.entries.inventory import Inventory

MAX_CALLS = 256
MAX_PASSES = 4  # A second step may compile too, as DDP's does once it has rebuilt its buckets.
_ROOM = 3 * MIB  # half for descriptions, and half for values
_MAX_FLOATS, _MAX_INDICES = 4 * KIB, 512 * KIB
_GRAD_MODES: dict[str, Callable[[], Any]] = {
    "on": torch.enable_grad,
    "off": torch.no_grad,
    "inference": torch.inference_mode,
}
_WAITS = "so the job waits while a joining host compiles"


class Watcher:
    """Adds the calls of a member's compiled modules to the recording, until it is closed."""

    def __init__(self, inventory: Inventory, recording: Recording) -> None:
        self._recording = recording
        self._compiled = CompiledModules(inventory)
        self._calls: dict[bytes, Call] = {}
        self._room_for_calls = self._room_for_values = _ROOM // 2
        self._is_inside = False
        self._graphs = graphs_compiled()  # and from now on, those that a warm-up will compile
        self._uncovered = ""
        self._undo = ExitStack()
        for name, module in self._compiled.callable.items():
            self._undo.callback(
                internals.dynamo.intercept_calls(module, partial(self._watch, name))
            )
        for name, table, key in self._compiled.script_hooks() if self._compiled.callable else ():
            replace_hook(self._undo, table, key, partial(self._watch_hook, name, table[key]))

    def close(self) -> None:
        self._undo.close()
        if graphs_compiled() > self._graphs:
            cause = self._uncovered or (
                "the first step compiled something other than a module of the state, such as a "
                "function or an optimizer's step"
            )
            self._recording.caveat = f"{cause}, {_WAITS} that"

    def _watch_hook(self, name: str, hook: Callable[..., Any], *arguments: Any) -> Any:
        result = hook(*arguments)
        if result is not None and name not in self._recording.steering_hooks:
            self._recording.steering_hooks.append(name)
        return result

    def _watch(self, name: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_inside or in_backward():
            return run(*args, **kwargs)
        call, before = self._note(name, (args, kwargs)), graphs_compiled()
        self._is_inside = True
        try:
            output = run(*args, **kwargs)
        finally:
            self._is_inside = False
            self._graphs += graphs_compiled() - before if call else 0
        for number, tensor in enumerate(tensors_in(output)):
            if call and tensor.grad_fn is not None:
                tensor.register_hook(partial(_note_gradient, call, number))
        return output

    def _note(self, name: str, arguments: Any) -> Call | None:
        if name in self._compiled.below_fsdp:
            self._uncovered = f"the script calls {name} other than through its FSDP2 root"
            return None
        module, tensors = self._compiled.callable[name], list[torch.Tensor]()
        try:
            call = _describe_call(name, module, describe(arguments, tensors))
        except (Indescribable, RecursionError) as error:
            self._uncovered = f"{name} takes an argument that cannot be imitated ({error})"
            return None
        if (key := msgspec.msgpack.encode(call)) in self._calls:
            return self._calls[key]
        if len(self._calls) >= MAX_CALLS or len(key) > self._room_for_calls:
            self._uncovered = "the first step calls compiled modules in too many ways"
            return None
        self._room_for_calls -= len(key)
        for number, tensor in enumerate(tensors):
            limit = _MAX_FLOATS if tensor.is_floating_point() else _MAX_INDICES
            if (size := size_of([tensor])) <= min(limit, self._room_for_values):
                call.values[number] = bytes_of([tensor])
                self._room_for_values -= size
        self._calls[key] = call
        self._recording.calls.append(call)
        return call


def _describe_call(name: str, module: nn.Module, arguments: Any) -> Call:
    parts = list(enumerate(module.modules()))
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    grad_mode = "on" if torch.is_grad_enabled() else "off"
    return Call(
        name,
        arguments,
        values={},
        grad_mode="inference" if torch.is_inference_mode_enabled() else grad_mode,
        autocast={device: name_of(torch.get_autocast_dtype(device)) for device in devices},
        evaluating=[n for n, part in parts if not part.training],
        unsynced=[
            n
            for n, part in parts
            if isinstance(part, DistributedDataParallel) and not part.require_backward_grad_sync
        ],
        frozen=[
            n for n, parameter in enumerate(module.parameters()) if not parameter.requires_grad
        ],
    )


def _note_gradient(call: Call, number: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        call.retains_graph |= internals.dynamo.backward_retains_graph()
        if number not in call.backward:
            call.backward.append(number)


def warm_up(inventory: Inventory, recording: Recording) -> str:
    """Makes the recorded calls until they compile nothing more. Returns a caveat, or nothing."""
    if not recording.calls:
        return ""
    compiled, caveat = CompiledModules(inventory), ""
    parts = {id(p): p for module in compiled.callable.values() for p in module.modules()}
    sharded = list(filter(internals.dynamo.is_fully_sharded, parts.values()))
    with left_unchanged(compiled, recording.steering_hooks, Restored(inventory)):
        try:
            for number in range(MAX_PASSES):
                before = graphs_compiled()
                for call in recording.calls:
                    _repeat(call, compiled.callable[call.module])
                for module in sharded:
                    internals.dynamo.end_fsdp_iteration(module, has_failed=False)
                if number and graphs_compiled() == before:
                    break
        except Exception as error:
            summary = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            caveat = f"the warm-up of {call.module} failed ({summary}), {_WAITS} it"
            for module in sharded:
                internals.dynamo.end_fsdp_iteration(module, has_failed=True)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if not caveat and compiled.has_compiled_hooks():
        return "hooks inside a compiled module also see the made-up data of a joiner's warm-up"
    return caveat


def _repeat(call: Call, module: nn.Module) -> None:
    evaluating, frozen = set(call.evaluating), set(call.frozen)
    for number, part in enumerate(module.modules()):
        part.training = number not in evaluating
        if isinstance(part, DistributedDataParallel):
            part.require_backward_grad_sync = number not in call.unsynced
    for number, parameter in enumerate(module.parameters()):
        if parameter.requires_grad == (number in frozen):
            parameter.requires_grad_(number not in frozen)
    with ExitStack() as modes:
        modes.enter_context(_GRAD_MODES[call.grad_mode]())
        args, kwargs = make(call.arguments, call.values, {})
        for device, dtype in call.autocast.items():
            modes.enter_context(torch.autocast(device, dtype_named(dtype)))
        outputs = list(tensors_in(module(*args, **kwargs)))
    if roots := [outputs[number] for number in call.backward]:
        gradients = [torch.ones_like(root) for root in roots]
        torch.autograd.backward(roots, gradients, retain_graph=call.retains_graph)
