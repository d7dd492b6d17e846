"""Schedulers, their wrappers, and schedules that depend on the number of ranks.

Accelerate's wrapper steps its scheduler once for each process. After a resize it is made to keep
the stride that it began with, since the lengths in the saved state are in those steps. What a
`LambdaLR` knows is in a function, which is not saved, and which the script may or may not build for
the new size. A digest of the function's values tells which.
"""

import inspect
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from msgspec import Struct
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, MultiplicativeLR
from xxhash import xxh3_64_intdigest

from trainer_hooks.internals import names_in, scheduler_step_count
from trainer_hooks.state.entries.entry import ObjectEntry, attribute
from trainer_hooks.state.interface import Notify, StateError, listed

_SAMPLED_STEPS = sorted({int(1.3**power) - 1 for power in range(66)})  # up to 25 million
_MAX_CONSTANTS = 32
_FIX = (
    "pass step_scheduler_with_optimizer=False to Accelerator, and give the schedule's lengths in "
    "optimizer steps"
)

Function = Callable[[int], Any]


class Schedule(Struct):
    """What a scheduler's saved state does not say of it."""

    stride: int = 1  # its steps for each one that the script asks for
    own_stride: int = 1  # what Accelerate would take, at the size that the job had then
    constants: dict[str, str] = {}  # that its functions refer to
    # By function, under Accelerate:
    shapes: list[int] = []  # a digest of its values at each of the script's steps
    scaled: list[bool] = []  # the script built it for `own_stride`


def scheduler_entry(entry: ObjectEntry) -> "SchedulerEntry | None":
    """Returns an entry for a scheduler, or for an object that saves no more than its schedulers."""
    obj = entry.obj
    if isinstance(obj, LRScheduler):
        return SchedulerEntry(entry, [obj])
    one = attribute(obj, "scheduler")
    held = attribute(obj, "schedulers") if one is None else [one]
    if held and isinstance(held, list | tuple) and all(isinstance(s, LRScheduler) for s in held):
        with suppress(StateError):
            saved, theirs = entry.state_dict(), held[0].state_dict()
            if isinstance(saved, dict) and saved and saved.keys() <= theirs.keys():
                return SchedulerEntry(entry, held, is_whole=saved.keys() == theirs.keys())
    return None


class SchedulerEntry(ObjectEntry):
    """A scheduler, or a wrapper of some. Either is saved and loaded by its own methods."""

    def __init__(
        self, entry: ObjectEntry, schedulers: Sequence[LRScheduler], is_whole: bool = True
    ) -> None:
        super().__init__(entry.name, entry.obj, entry.per_rank)
        self.is_scripted, self.schedulers, self._is_whole = False, list(schedulers), is_whole
        self._functions = [
            (scheduler, index, function)
            for scheduler in _nested(schedulers)
            if isinstance(scheduler, LambdaLR | MultiplicativeLR)
            for index, function in enumerate(scheduler.lr_lambdas)
            # The attributes of any other callable are saved.
            if isinstance(function, FunctionType) or not attribute(function, "__dict__")
        ]
        accelerated = getattr(sys.modules.get("accelerate.scheduler"), "AcceleratedScheduler", ())
        self._is_accelerated = isinstance(self.obj, accelerated)

    @property
    def real_kind(self) -> str:
        return type(self.schedulers[0]).__name__ if self._is_whole else self.kind

    def as_built(self) -> Schedule:
        constants = dict(pair for *_, function in self._functions for pair in _constants(function))
        constants = dict(list(constants.items())[:_MAX_CONSTANTS])
        if not self._is_accelerated:
            return Schedule(constants=constants)
        stride = self._stride_at(sys.modules["accelerate.state"].AcceleratorState().num_processes)
        return Schedule(stride, stride, constants, self._shapes(stride))

    def forget_resume(self) -> None:
        """Takes out what `resume` has put in, so that it can be called again."""
        for scheduler, index, function in self._functions:
            wrapped = scheduler.lr_lambdas[index]
            if isinstance(wrapped, partial) and wrapped.func is _rescaled:
                scheduler.lr_lambdas[index] = function
        if self._is_accelerated and getattr(self.obj.step, "func", None) is _step:
            del self.obj.step

    def _stride_at(self, ranks: int) -> int:
        repeats = self._is_accelerated and self.obj.step_with_optimizer
        return ranks if repeats and not self.obj.split_batches else 1

    def _shapes(self, stride: int) -> list[int]:
        distinct = {id(function): function for *_, function in self._functions}
        shapes = {key: _shape(function, stride) for key, function in distinct.items()}
        return [shapes[id(function)] for *_, function in self._functions]

    def resume(
        self, now: Schedule, then: Schedule | None, sizes: tuple[int, int], notify: Notify
    ) -> Schedule:
        """Makes the schedule go on as it was saved, or warns. Returns the one that is in force.

        `sizes` are the job's, then and now.
        """
        then = then or Schedule(self._stride_at(sizes[0]), self._stride_at(sizes[0]))
        if self._is_accelerated:
            return self._keep_stride(now, then, notify)
        changes = [
            f"{name} from {was} to {now.constants[name]}"
            for name, was in then.constants.items()
            if now.constants.get(name, was) != was
        ]
        if then.stride != 1:
            notify(
                "inexact",
                f"{self.name} was saved under Accelerate, which took {then.stride} of its steps at "
                "a time, and now takes one; go on passing it to accelerator.prepare()",
            )
        elif changes and sizes[0] != sizes[1]:
            notify("inexact", self._changed(changes) + "build it from the job's steps alone")
        return now

    def _changed(self, changes: Sequence[str]) -> str:
        return (
            f"the function of {self.name} may depend on the number of ranks"
            + f" ({listed(changes)})" * bool(changes)
            + ", so the learning rate may differ from an undisturbed run's; "
        )

    def _keep_stride(self, now: Schedule, then: Schedule, notify: Notify) -> Schedule:
        stride, own, count = then.stride, now.own_stride, len(self._functions)
        scaled = then.scaled if len(then.scaled) == count else [False] * count
        unscaled, is_exact = self._shapes(stride), True
        if own != then.own_stride and len(then.shapes) != count:
            is_exact = False
        elif own != then.own_stride:
            scaled = [shape != was for shape, was in zip(unscaled, then.shapes, strict=True)]
        shapes = []
        for number, (scheduler, index, function) in enumerate(self._functions):
            shapes.append((now.shapes if scaled[number] else unscaled)[number])
            if scaled[number] and own != stride:
                scheduler.lr_lambdas[index] = partial(_rescaled, function, own, stride)
                is_exact &= isinstance(scheduler, LambdaLR)  # the other multiplies at each step
        if own != stride:
            self.obj.step = partial(_step, self.obj, stride)
        if own != then.own_stride and not (is_exact and shapes == then.shapes):
            notify("inexact", self._changed([]) + _FIX)
        elif own != then.own_stride and own != stride:
            notify(
                "deferred",
                f"Accelerate would now step the scheduler {self.name!r} {own} at a time; ftd keeps "
                f"it at {stride}, as the job began, so that the learning rate does not depend on "
                f"resizes. For one that does not depend on the first size either, {_FIX}",
            )
        return Schedule(stride, own, now.constants, shapes, scaled)


def _nested(schedulers: Sequence[Any]) -> Iterator[LRScheduler]:
    """Yields the schedulers, and those that they chain."""
    for scheduler in schedulers:
        if isinstance(scheduler, LRScheduler):
            yield scheduler
            for value in vars(scheduler).values():
                yield from _nested(value if isinstance(value, list | tuple) else ())


def _step(wrapper: Any, stride: int, *arguments: Any, **options: Any) -> None:
    """Does what Accelerate's `step` would in a job of `stride` processes."""
    is_due = wrapper.gradient_state.sync_gradients or not wrapper.step_with_optimizer
    splits, wrapper.split_batches = wrapper.split_batches, True  # one step for each call
    try:
        for _ in range(stride if is_due else 1):
            last = getattr(wrapper.scheduler, "total_steps", None)  # OneCycleLR raises beyond it
            if not is_due or last is None or scheduler_step_count(wrapper.scheduler) <= last:
                type(wrapper).step(wrapper, *arguments, **options)
    finally:
        wrapper.split_batches = splits


def _rescaled(function: Function, built_for: int, stride: int, step: int) -> Any:
    return function(step * built_for // stride)


def _shape(function: Function, stride: int) -> int:
    """Returns a digest of the function at multiples of `stride`, and of where its plateaus end."""

    def at(step: int) -> str:
        try:
            return f"{float(function(step * stride)):.10f}"
        except Exception:  # such as past the end of a table
            return ""

    steps, values = _SAMPLED_STEPS, list(map(at, _SAMPLED_STEPS))

    def plateau_end(index: int) -> int:
        gap = range(steps[index], steps[index + 1])
        return bisect_left(gap, True, key=lambda step: at(step) != values[index])

    flat = (i for i in range(1, len(steps) - 1) if values[i - 1] == values[i] != values[i + 1])
    return xxh3_64_intdigest(repr((values, list(map(plateau_end, flat)))).encode())


def _constants(function: Any) -> Iterator[tuple[str, str]]:
    """Yields the numbers that a function was given or refers to, without calling it."""
    found: dict[str, Any] = {}
    if isinstance(function, partial):
        found = {
            f"argument {i}": value for i, value in enumerate(function.args)
        } | function.keywords
    function = getattr(function, "func", function)
    with suppress(TypeError, ValueError):  # no Python function, or a variable that is not yet set
        variables = inspect.getclosurevars(function)
        found = {**variables.globals, **variables.nonlocals, **found}
        found |= {"self": function.__self__} if inspect.ismethod(function) else {}
        for _ in range(2):  # as far as self.hparams.total_steps
            found |= {
                f"{path}.{name}": holder.get(name)
                if type(holder) is dict
                else attribute(holder, name)
                for path, holder in found.items()
                if not (holder is None or inspect.ismodule(holder) or _is_number(holder))
                for name in names_in(function)
            }
    return ((name, f"{value:.12g}") for name, value in found.items() if _is_number(value))


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and value.bit_length() < 64)
