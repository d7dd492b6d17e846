"""Describes the arguments of a call in plain data, and makes others like them."""

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch

from trainer_hooks.in_place.internals.dynamo import dynamic_marks, mark_dimensions
from trainer_hooks.in_place.set_up.recording import fill
from trainer_hooks.internals import PLAIN_TENSORS


class Indescribable(Exception):
    """Holds the name of a type that no description could make again."""


def describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Returns plain data with none of the tensors' elements. Adds the tensors to `tensors`."""
    kind = type(value)
    if value is None or kind in (bool, float, str) or (kind is int and abs(value) < 2**63):
        return value
    if kind in PLAIN_TENSORS and value.layout == torch.strided and not value.is_nested:
        # Dynamo compiles anew if one tensor was given twice, and then two are.
        number = next((n for n, tensor in enumerate(tensors) if tensor is value), len(tensors))
        tensors[number : number + 1] = [value]
        form = [list(value.shape), list(value.stride()), name_of(value.dtype), value.device.type]
        return ["tensor", number, *form, value.requires_grad, dynamic_marks(value)]
    if kind is torch.dtype:
        return ["dtype", name_of(value)]
    if kind is torch.device:
        return ["device", value.type, value.index is not None]
    if _find(name := f"{kind.__module__}:{kind.__qualname__}") is kind:
        if isinstance(value, Enum):
            return ["enum", name, value.name]
        if kind in (list, tuple, torch.Size) or (isinstance(value, tuple) and _is_named(kind)):
            return ["items", name, [describe(item, tensors) for item in value]]
        if kind in (dict, OrderedDict):
            return ["pairs", name, [describe(pair, tensors) for pair in value.items()]]
        if kind is SimpleNamespace or dataclasses.is_dataclass(kind):
            return ["fields", name, describe(_fields_of(value), tensors)]
    raise Indescribable(kind.__name__)


def make(node: Any, values: dict[int, bytes], made: dict[int, torch.Tensor]) -> Any:
    """Undoes `describe`. It imports nothing, and calls no constructor of the script's."""
    if not isinstance(node, list):
        return node
    match node:
        case ["tensor", number, *form]:
            if number not in made:
                made[number] = _tensor(values.get(number), *form)
            return made[number]
        case ["dtype", name]:
            return dtype_named(name)
        case ["device", name, has_index]:
            return torch.empty(0, device=name).device if has_index else torch.device(name)
    tag, kind, content = node[0], _find(node[1]), node[2]
    if tag == "enum" and issubclass(kind, Enum):
        return kind[content]
    if tag == "fields" and (kind is SimpleNamespace or dataclasses.is_dataclass(kind)):
        value = kind.__new__(kind)  # type: ignore[arg-type]
        for name, item in make(content, values, made).items():
            object.__setattr__(value, name, item)
        return value
    items = [make(item, values, made) for item in content]
    if kind in (list, tuple, torch.Size, dict, OrderedDict):
        return kind(items)
    if _is_named(kind):
        return tuple.__new__(kind, items)
    raise Indescribable(node[1])


def tensors_in(value: Any, depth: int = 8) -> Iterator[torch.Tensor]:
    """Yields the tensors of a module's output."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, depth - 1)
    elif depth and isinstance(value, Mapping):
        yield from tensors_in(list(value.values()), depth - 1)
    elif depth and not isinstance(value, type | torch.nn.Module):
        yield from tensors_in(list(_fields_of(value).values()), depth - 1)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise Indescribable(name)
    return dtype


def _is_named(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


def _fields_of(value: Any) -> dict[str, Any]:
    declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    slots = {f.name: getattr(value, f.name) for f in declared if hasattr(value, f.name)}
    return slots | dict(getattr(value, "__dict__", {}))


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    return reduce(lambda owner, part: getattr(owner, part, None), path.split("."), found)


def _tensor(data: bytes | None, *form: Any) -> torch.Tensor:
    shape, strides, dtype, device, requires_grad, marks = form
    extent = 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    memory = torch.zeros(extent, dtype=dtype_named(dtype), device=device)
    if data is None and memory.is_floating_point():
        memory.copy_(torch.rand(extent, device=device))
    elif data is None and memory.dtype == torch.bool:
        memory.fill_(True)
    tensor = memory.as_strided(shape, strides).detach()
    if data is not None and all(s or n < 2 for n, s in zip(shape, strides, strict=True)):
        fill([tensor], data)
    if requires_grad:
        with torch.enable_grad():  # A leaf could not be changed in place.
            copy = tensor.requires_grad_().clone()
        tensor = copy if copy.stride() == tensor.stride() else tensor
    mark_dimensions(tensor, marks)
    return tensor
