"""Python values as MessagePack, without pickle.

None, bools, 64-bit ints, floats, strings and bytes stand for themselves. Anything else is a
list that starts with a tag. Types match exactly, since a subclass would come back as its base.
"""

import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import PosixPath
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import nn
from xxhash import xxh3_64_intdigest

from trainer_hooks.internals import PLAIN_TENSORS, is_dtensor, local_data
from trainer_hooks.state.encoding.files import DTYPE_NAMES, STORED_AS_PAIRS
from trainer_hooks.state.interface import StateError
from trainer_hooks.state.tensors.memory import byte_tensor

Node = Any

# Up to this size, an extra copy costs less than avoiding one.
SMALL_BYTES = 64 << 10
_MAX_DEPTH = 64
_MAX_NAMED = 64
_SEQUENCES: dict[str, type] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}
_SEQUENCE_TYPES = frozenset(_SEQUENCES.values())
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set, Counter)}


class Role(enum.Enum):
    """What changes a tensor, which decides how it is copied and if ranks should agree on it."""

    TRAINED = enum.auto()  # a parameter under an optimizer, or that optimizer's state
    BUFFER = enum.auto()
    BROADCAST_BUFFER = enum.auto()  # DDP overwrites it with rank 0's before each forward pass
    RENORMED = enum.auto()  # a max_norm embedding, which each rank's forward pass changes
    OTHER = enum.auto()

    @property
    def drifts(self) -> bool:
        """Whether each rank's forward pass may change its copy."""
        return self not in (Role.TRAINED, Role.OTHER)


class Leaf(NamedTuple):
    """A live tensor of the state, and the key that it is stored under."""

    key: str
    tensor: torch.Tensor
    role: Role
    parameter: torch.Tensor | None = None  # that this is optimizer state of


class TensorRef(NamedTuple):
    """What the structure says of a tensor whose data is stored under `key`."""

    key: str
    dtype_name: str
    shape: list[int]
    device_type: str
    distributed: bool
    parameter: bool
    requires_grad: bool

    @property
    def dtype(self) -> torch.dtype:
        return _dtype(self.dtype_name)


class Encoder:
    """Encodes the values of one entry, and collects their tensors."""

    def __init__(self) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.parameter: torch.Tensor | None = None  # for the leaves that follow

    def encode(self, value: Any, path: str, role: Role = Role.OTHER, depth: int = 0) -> Node:
        kind = type(value)
        if kind in PLAIN_TENSORS:
            return self.tensor(value, path, role)
        if value is None or kind in (bool, float, bytes):
            return value
        if kind is int:
            return value if -(1 << 63) <= value < 1 << 63 else ["int", hex(value)]
        if kind is str:
            return value if value.isascii() else ["str", value.encode(errors="surrogatepass")]
        if depth > _MAX_DEPTH:
            raise StateError(f"{path[:200]}: the value contains itself, or is nested too deeply")
        if kind in _SEQUENCE_TYPES:
            return [kind.__name__, self._items(value, path, role, depth)]
        if kind in (dict, OrderedDict, Counter, defaultdict):
            return self._mapping(value, path, role, depth)
        if kind is deque:
            return ["deque", self._items(value, path, role, depth), value.maxlen]
        if is_dtensor(value):
            return self.tensor(value, path, role)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            items = self._items(value, path, role, depth)
            return ["namedtuple", items, *_class_name(path, kind), list(kind._fields)]
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, path)
        return _encode_atom(value, path)

    def tensor(self, tensor: torch.Tensor, path: str, role: Role) -> Node:
        """Adds a leaf, and returns a node that has the fields of a `TensorRef`."""
        kind, distributed = type(tensor), is_dtensor(tensor)
        _require_storable(path, local_data(tensor) if distributed else tensor)
        key, repeat = path, 1
        while key in self.leaves:  # such as the paths of 1 and "1"
            repeat += 1
            key = f"{path}~{repeat}"
        self.leaves[key] = Leaf(key, tensor, role, self.parameter)
        return [
            "tensor",
            key,
            str(tensor.dtype),
            tuple(tensor.shape),
            "cpu" if tensor.is_cpu else tensor.device.type,
            distributed,
            kind is not torch.Tensor and isinstance(tensor, nn.Parameter),
            tensor.requires_grad,
        ]

    def _items(self, items: Iterable[Any], path: str, role: Role, depth: int) -> list[Node]:
        return [
            item
            if type(item) is float or (type(item) is int and -(1 << 63) <= item < 1 << 63)
            else self.encode(item, f"{path}.{index}", role, depth + 1)
            for index, item in enumerate(items)
        ]

    def _mapping(self, mapping: Any, path: str, role: Role, depth: int) -> Node:
        tensors_before = len(self.leaves)
        keys = [
            key if type(key) is str and key.isascii() else self.encode(key, f"{path}.<key>")
            for key in mapping
        ]
        if len(self.leaves) > tensors_before:
            raise StateError(f"{path}: a tensor cannot be a key, as its identity is not restored")
        values = [self.encode(v, f"{path}.{k}", role, depth + 1) for k, v in mapping.items()]
        node: list[Node] = [type(mapping).__name__, keys, values]
        if isinstance(mapping, OrderedDict):  # a module's state_dict has its versions there
            node.append(self.encode(dict(vars(mapping)), path, role, depth + 1))
        elif isinstance(mapping, defaultdict):
            factory = mapping.default_factory
            if factory is not None and factory not in _FACTORIES.values():
                raise StateError(f"{path}: cannot save a defaultdict of {factory!r}; use a dict")
            node.append(factory and factory.__name__)
        return node

    def _array(self, value: Any, path: str) -> Node:
        array = np.asarray(value)
        if array.dtype.kind not in "biufcmMSU":
            raise StateError(f"{path}: cannot save NumPy data of dtype {array.dtype}")
        if isinstance(value, np.generic):
            return ["numpy scalar", array.dtype.str, array.tobytes()]
        data = array.tobytes() if array.nbytes <= SMALL_BYTES else None
        if data is None:
            raw = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
            data = self.tensor(torch.from_numpy(raw), path, Role.OTHER)
        return ["ndarray", array.dtype.str, list(array.shape), data]


def _encode_atom(value: Any, path: str) -> Node:
    kind = type(value)
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is bytearray:
        return ["bytearray", bytes(value)]
    if kind is range:
        return ["range", hex(value.start), hex(value.stop), hex(value.step)]
    if kind is PosixPath:
        return ["path", bytes(value)]
    if kind in (torch.dtype, torch.device):
        return [kind.__name__, str(value)]
    if kind is torch.Generator:
        return ["generator", value.device.type, value.get_state().numpy().tobytes()]
    if isinstance(value, enum.Enum) and value.name in kind.__members__:
        return ["enum", *_class_name(path, kind), value.name]
    raise StateError(
        f"{path}: cannot save a {kind.__module__}.{kind.__qualname__}; have state_dict() return "
        "tensors, arrays, numbers, strings and built-in containers of those"
    )


def _require_storable(path: str, tensor: torch.Tensor) -> None:
    plain = type(tensor) in PLAIN_TENSORS
    if not plain and nn.parameter.is_lazy(tensor):
        problem = "an uninitialised parameter; run one forward pass first"
    elif not plain and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"the tensor subclass {type(tensor).__name__}"
    elif tensor.layout is not torch.strided or tensor.is_nested:
        problem = "a sparse or nested tensor"
    elif tensor.is_meta:
        problem = "a tensor on the meta device"
    elif tensor.dtype not in DTYPE_NAMES and tensor.dtype not in STORED_AS_PAIRS:
        problem = f"a tensor of dtype {tensor.dtype}"
    else:
        return
    raise StateError(f"{path}: cannot save {problem}")


def _class_name(path: str, kind: type) -> tuple[str, str]:
    if _find_class(kind.__module__, kind.__qualname__) is not kind:
        raise StateError(
            f"{path}: a restore could not find the class {kind.__qualname__}; define it under "
            "that name at the top level of a module"
        )
    return kind.__module__, kind.__qualname__


def _find_class(module: str, name: str) -> Any:
    """Looks among what is already imported, so a checkpoint cannot cause code to run."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise StateError(f"the checkpoint uses {name}, which this version of PyTorch lacks")
    return dtype


def tensor_ref(node: Node) -> TensorRef | None:
    return TensorRef(*node[1:]) if isinstance(node, list) and node[0] == "tensor" else None


def named_nodes(path: str, node: Node, depth: int = 3) -> Iterator[tuple[str, Node]]:
    """Takes small dicts apart, so that a difference can be named by its key."""
    is_dict = isinstance(node, list) and node[0] in ("dict", "OrderedDict")
    if is_dict and depth and 0 < len(node[1]) <= _MAX_NAMED:
        for key, value in zip(node[1], node[2], strict=True):
            yield from named_nodes(f"{path}.{key}", value, depth - 1)
    else:
        yield path, node


def node_digest(node: Node) -> int:
    return xxh3_64_intdigest(msgspec.msgpack.encode(node))


def differing_nodes(first: dict[str, Node], second: dict[str, Node]) -> Iterator[str]:
    """Yields the keys whose nodes differ. They are compared encoded, so that NaN equals itself."""
    encode = msgspec.msgpack.encode
    return (key for key in first | second if encode(first.get(key)) != encode(second.get(key)))


def _no_tensors(ref: TensorRef) -> torch.Tensor:
    raise AssertionError(f"{ref.key} is a tensor, in a value that was saved without any")


def decode(node: Node, allocate: Callable[[TensorRef], torch.Tensor] = _no_tensors) -> Any:
    """Rebuilds a value around the tensors that `allocate` gives, which may be filled later."""
    if not isinstance(node, list):
        return node

    def each(nodes: list[Node]) -> list[Any]:
        return [decode(item, allocate) if isinstance(item, list) else item for item in nodes]

    match node:
        case ["tensor", *fields]:
            ref = TensorRef(*fields)
            if ref.parameter:
                return nn.Parameter(allocate(ref), ref.requires_grad)
            return allocate(ref).requires_grad_(ref.requires_grad)
        case [tag, items] if tag in _SEQUENCES:
            return _SEQUENCES[tag](each(items))
        case ["dict" | "Counter" | "OrderedDict" | "defaultdict" as tag, keys, values, *extra]:
            return _mapping(tag, dict(zip(each(keys), each(values), strict=True)), each(extra))
        case ["deque", items, maxlen]:
            return deque(each(items), maxlen)
        case ["namedtuple", items, module, name, fields]:
            kind = _find_class(module, name)
            if list(getattr(kind, "_fields", ())) != fields or not issubclass(kind, tuple):
                raise StateError(f"the script has no named tuple {module}.{name} of {fields}")
            return tuple.__new__(kind, each(items))
        case ["ndarray", dtype, shape, bytes(data)]:
            return np.frombuffer(data, dtype).reshape(shape).copy()
        case ["ndarray", dtype, shape, data]:
            return decode(data, allocate).numpy().view(dtype).reshape(shape)
    return _decode_atom(node)


def _mapping(tag: str, items: dict[Any, Any], extra: list[Any]) -> Any:
    if tag == "OrderedDict":
        ordered = OrderedDict(items)
        vars(ordered).update(extra[0])
        return ordered
    if tag == "defaultdict":
        return defaultdict(extra[0] and _FACTORIES[extra[0]], items)
    return Counter(items) if tag == "Counter" else items


def _decode_atom(node: Node) -> Any:
    match node:
        case ["int", digits]:
            return int(digits, 16)
        case ["str", data]:
            return data.decode(errors="surrogatepass")
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["bytearray", data]:
            return bytearray(data)
        case ["range", *bounds]:
            return range(*(int(bound, 16) for bound in bounds))
        case ["path", data]:
            return PosixPath(data.decode(errors="surrogateescape"))
        case ["dtype", name]:
            return _dtype(name)
        case ["device", name]:
            return torch.device(name)
        case ["numpy scalar", dtype, data]:
            return np.frombuffer(data, dtype)[0]
        case ["generator", device_type, data]:
            return torch.Generator(device_type).set_state(byte_tensor(data))
        case ["enum", module, name, member]:
            kind = _find_class(module, name)
            if not isinstance(kind, enum.EnumType) or member not in kind.__members__:
                raise StateError(f"the script has no enum member {module}.{name}.{member}")
            return kind[member]
    raise StateError(f"the checkpoint holds a value of the unknown kind {node[0]!r}")
