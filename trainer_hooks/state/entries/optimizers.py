"""Optimizers: state keyed by parameter name, and rebuilt from the saved keys."""

from collections import Counter
from collections.abc import Iterable, Mapping
from operator import is_
from typing import Any, NamedTuple

import torch
from torch.optim import LBFGS, Optimizer

from trainer_hooks.internals import has_state_dict_hooks, is_dtensor, local_data
from trainer_hooks.state.encoding.values import Encoder, Node, Role, TensorRef, decode, tensor_ref
from trainer_hooks.state.entries.entry import Entry, Load, ObjectEntry, Targets, Tree
from trainer_hooks.state.entries.joined import JoinedOptimizers
from trainer_hooks.state.interface import Notify, StateError, require_same_keys
from trainer_hooks.state.tensors.compare import tensor_meta


class Owner(NamedTuple):
    """The module entry that holds a parameter, and the parameter's key in it."""

    entry: Entry
    key: str
    parameter: torch.Tensor


class OptimizerView(NamedTuple):
    parameters: list[list[torch.Tensor]]  # by group
    options: list[dict[str, Any]]  # by group
    state: list[tuple[Any, Any]]  # each under a parameter, or under a key of the optimizer's own
    extras: dict[str, Any]  # whatever else its state_dict has


def is_stock(optimizer: Any) -> bool:
    """Whether `state` and `param_groups` are all there is to save and load."""
    kind = type(optimizer)
    return (
        kind.state_dict is Optimizer.state_dict
        and kind.load_state_dict is Optimizer.load_state_dict
        and not has_state_dict_hooks(optimizer)
    )


class OptimizerEntry(Entry):
    """An optimizer, or several as one. `obj` is the real one, whatever the script wraps it in.

    Args:
        wrapper: Saves and loads in the optimizer's place.
        outer: The outermost `Optimizer` around `obj`, which gives the entry its stored kind.
        former: What an older release took the script's object for.
        container: The script's object, if it only lists the optimizers.
    """

    def __init__(
        self,
        name: str,
        obj: Any,
        per_rank: bool,
        wrapper: ObjectEntry | None = None,
        *,
        outer: Optimizer | None = None,
        former: Entry | None = None,
        container: object = None,
    ) -> None:
        super().__init__(name, obj, per_rank)
        self.wrapper, self.former, self._outer = wrapper, former, outer
        self.members: list[Optimizer] = obj.members if isinstance(obj, JoinedOptimizers) else [obj]
        # All whose steps torch's hooks may report: a wrapper's, its optimizer's, or both.
        self.layers = [o for o in (container, outer, *self.members) if isinstance(o, Optimizer)]
        self.replaced: list[str] = []  # saved options that gave way to the script's, in words

    def state_dict(self) -> Any:
        return self.wrapper.state_dict() if self.wrapper else super().state_dict()

    def load_state_dict(self, value: Any) -> None:
        Entry.load_state_dict(self.wrapper or self, value)

    @property
    def kind(self) -> str:
        return self.real_kind if self._outer is None else type(self._outer).__name__

    @property
    def real_kind(self) -> str:
        return "+".join(type(member).__name__ for member in self.members)

    @property
    def is_stock(self) -> bool:
        return self.wrapper is None and is_stock(self.obj)

    def is_live(self, view: OptimizerView) -> bool:
        """Whether a view has the optimizer's own tables and options, and nothing else."""
        state, options = self.obj.state, list(map(group_options, self.obj.param_groups))
        return (
            not view.extras
            and _are_same(dict(view.state), state)
            and all(map(_are_same, view.options, options))
        )

    def parameters(self) -> list[list[torch.Tensor]]:
        return [list(group["params"]) for group in self.obj.param_groups]

    def check_rates(self, notify: Notify) -> None:
        """Warns if a schedule overwrites its own base rate, which a restore would set apart."""
        for group in self.obj.param_groups:
            if isinstance(rate := group.get("lr"), torch.Tensor) and rate is group.get(
                "initial_lr"
            ):
                notify(
                    "inexact",
                    f"{self.name} has one tensor as both lr and initial_lr, as SequentialLR leaves "
                    "it before torch 2.10, so the schedule is wrong and a restart changes it; give "
                    "lr as a float, or upgrade torch",
                )
                return

    def device_addresses(self) -> set[int]:
        """Returns where its state lies on CUDA, which a graph that steps it would keep."""
        tables = (table for table in self.obj.state.values() if isinstance(table, dict))
        tensors = (v for table in tables for v in table.values() if isinstance(v, torch.Tensor))
        return {local_data(t).data_ptr() for t in tensors if t.is_cuda and not t.is_sparse}

    def view(self) -> OptimizerView:
        parameters = self.parameters()
        if self.is_stock:
            options = [group_options(group) for group in self.obj.param_groups]
            return OptimizerView(parameters, options, list(self.obj.state.items()), {})
        extras = dict(self.state_dict())
        groups, state = extras.pop("param_groups", []), extras.pop("state", None)
        if state is None or group_sizes(groups) != list(map(len, parameters)):
            raise StateError(f"{self.name}: its state_dict() does not describe its param_groups")
        by_index = {
            index: parameter
            for group, members in zip(groups, parameters, strict=True)
            for index, parameter in zip(group["params"], members, strict=True)
        }
        keyed = [(by_index.get(key, key), value) for key, value in state.items()]
        return OptimizerView(parameters, list(map(group_options, groups)), keyed, extras)

    def _names(
        self, parameters: list[list[torch.Tensor]], owners: Mapping[int, Owner]
    ) -> dict[int, str]:
        """Names each parameter, by id: by its key in a module, or else by its index, as "#3"."""
        flat = [id(parameter) for group in parameters for parameter in group]
        modules = {owners[key].entry for key in flat if key in owners}
        for module in modules:
            if module.per_rank and not self.per_rank:
                raise StateError(f"{self.name} trains {module.name}, so it must be PerRank too")
        names = {}
        for index, key in enumerate(flat):
            if (owner := owners.get(key)) is None:
                names[key] = f"#{index}"
            else:
                names[key] = owner.key if len(modules) == 1 else f"{owner.entry.name}.{owner.key}"
        return names

    def tree(self, view: OptimizerView, owners: Mapping[int, Owner]) -> Tree:
        encoder, names = Encoder(), self._names(view.parameters, owners)
        state, other_state = {}, {}
        for key, value in view.state:
            if not isinstance(key, torch.Tensor):
                other_state[key] = value
            elif (name := names.get(id(key))) is None:
                raise StateError(f"{self.name} has state for a tensor that is in no param_group")
            elif type(value) is not dict or value:  # A mere lookup leaves an empty dict behind.
                encoder.parameter = key
                state[name] = encoder.encode(value, f"{self.name}.state.{name}", Role.TRAINED)
        encoder.parameter = None
        node = {
            "groups": [[names[id(p)] for p in group] for group in view.parameters],
            "options": encoder.encode(view.options, f"{self.name}.param_groups"),
            "state": state,
            "other_state": encoder.encode(other_state, f"{self.name}.state"),
            "extras": encoder.encode(view.extras, self.name),
            # Parameters outside the state's modules would otherwise be lost.
            "parameters": {
                names[id(p)]: encoder.tensor(p, f"{self.name}.params.{names[id(p)]}", Role.TRAINED)
                for group in view.parameters
                for p in group
                if id(p) not in owners
            },
        }
        return Tree(node, encoder.leaves)

    def prepare_load(self, node: Node, owners: Mapping[int, Owner], targets: Targets) -> Load:
        grown = self._grown_groups(node["groups"], owners, targets.same_form)
        parameters = grown or self.parameters()
        names = self._names(parameters, owners)
        self._require_same_groups(node["groups"], [[names[id(p)] for p in g] for g in parameters])
        options = targets.decode_like(node["options"], {})
        if targets.keeps_options:
            self._keep_options(options)
        state = list(targets.decode_like(node["other_state"], {}).items())
        by_name = {}
        for group, own_options in zip(parameters, options, strict=True):
            for parameter in group:
                by_name[names[id(parameter)]] = parameter, own_options
        for name, saved in node["parameters"].items():
            ref = tensor_ref(saved)
            assert ref is not None
            targets.in_place(ref, by_name[name][0])
        reusable = self._reusable_state(names) if self.is_stock else {}
        for name, saved in node["state"].items():
            decoded = _decode_state(saved, *by_name[name], targets, reusable)
            state.append((by_name[name][0], decoded))
        view = OptimizerView(parameters, options, state, targets.decode_like(node["extras"], {}))

        def load() -> None:
            if grown:
                self._regroup(grown)
            self._assign(view) if self.is_stock else self._load(view)

        return load

    def _keep_options(self, saved: list[dict[str, Any]]) -> None:
        """Replaces the saved options by the script's, for `--fresh NAME.param_groups`."""
        for index, own in enumerate(map(group_options, self.obj.param_groups[: len(saved)])):
            self.replaced += [
                f"{key} goes from {was} to {own[key]}"
                for key, was in saved[index].items()
                if key != "initial_lr"
                and isinstance(was, float | tuple)
                and own.get(key, was) != was
            ]
            saved[index] = own

    def _grown_groups(
        self, saved: list[list[str]], owners: Mapping[int, Owner], same_form: bool | None
    ) -> list[list[torch.Tensor]] | None:
        """The saved groups, if training has changed them and the state's modules have them all."""
        current = self.parameters()
        if list(map(len, saved)) == list(map(len, current)):
            return None
        if len(self.members) > 1 and len(saved) != len(current):
            return None  # nothing says which member has gained a group
        if not (same_form or (same_form is None and len(saved) > len(current))):
            return None
        own = parameters_of(self.obj)
        loose = {f"#{index}": p for index, p in enumerate(own) if id(p) not in owners}
        trained = {owners[id(p)].entry for p in own if id(p) in owners}
        for known in (
            {o.key: o.parameter for o in owners.values() if o.entry in trained} | loose,
            {f"{o.entry.name}.{o.key}": o.parameter for o in owners.values()} | loose,
        ):
            if all(name in known for group in saved for name in group):
                return [[known[name] for name in group] for group in saved]
        return None

    def _regroup(self, parameters: list[list[torch.Tensor]]) -> None:
        groups = self.obj.param_groups
        del groups[len(parameters) :]
        for group, members in zip(groups, parameters, strict=False):
            group["params"] = members
        for members in parameters[len(groups) :]:
            groups.append({**self.obj.defaults, "params": members})

    def _reusable_state(self, names: Mapping[int, str]) -> dict[str, torch.Tensor]:
        """Returns the state tensors that exist already, by key, as filling them needs no memory.

        That spares the page faults too, and a CUDA graph keeps their addresses.
        """
        tensors = {
            f"{self.name}.state.{names[id(parameter)]}.{key}": value
            for parameter, values in self.obj.state.items()
            if id(parameter) in names and isinstance(values, dict)
            for key, value in values.items()
            if _can_be_filled(value, parameter)
        }
        held = (*tensors.values(), *parameters_of(self.obj))
        users = Counter(map(_storage_address, held))
        return {key: t for key, t in tensors.items() if users[_storage_address(t)] == 1}

    def _require_same_groups(self, saved: list[list[str]], current: list[list[str]]) -> None:
        if len(saved) != len(current):
            raise StateError(
                f"{self.name} has {len(current)} param_groups in the script but {len(saved)} in "
                "the checkpoint"
            )
        for index, (before, now) in enumerate(zip(saved, current, strict=True)):
            require_same_keys(f"{self.name}.param_groups.{index}.", before, now)
        # The state of LBFGS is one flat vector.
        if saved != current and any(isinstance(member, LBFGS) for member in self.members):
            raise StateError(f"{self.name} has its parameters in another order than was saved")

    def _assign(self, view: OptimizerView) -> None:
        """Sets a stock optimizer's state and options directly.

        `load_state_dict` would round float32 state to a bfloat16 parameter's dtype.
        """
        self.obj.state.clear()
        self.obj.state.update(view.state)
        reused: set[int] = set()
        for group, options in zip(self.obj.param_groups, view.options, strict=True):
            for key, saved in options.items():
                # A compiled step holds on to a tensor lr, and groups may share one.
                current = group.get(key)
                if _alike(current, saved) and (id(current) not in reused or current.equal(saved)):
                    current.detach().copy_(saved)
                    reused.add(id(current))
                else:
                    group[key] = saved

    def _load(self, view: OptimizerView) -> None:
        """Loads through the optimizer's own `load_state_dict`, for one that is not stock."""
        indices = {id(p): i for i, p in enumerate(p for group in view.parameters for p in group)}
        groups = [
            {**options, "params": [indices[id(p)] for p in group]}
            for options, group in zip(view.options, view.parameters, strict=True)
        ]
        state = {indices.get(id(key), key): value for key, value in view.state}
        rates = [group.get("lr") for group in self.obj.param_groups]
        self.load_state_dict({**view.extras, "state": state, "param_groups": groups})
        # A CUDA graph needs its tensor lr, which torchtitan saves as a number.
        for group, rate in zip(self.obj.param_groups, rates, strict=False):
            is_number = isinstance(group.get("lr"), float)
            if isinstance(rate, torch.Tensor) and is_number and group.get("capturable"):
                group["lr"] = rate.fill_(group["lr"])
        # Undo the rounding of the inherited method wherever state_dict() shows it.
        saved_state = {id(key): value for key, value in view.state if isinstance(value, dict)}
        for parameter, loaded in self.view().state:
            for key, saved in saved_state.get(id(parameter), {}).items():
                now = loaded.get(key)
                rounded = isinstance(saved, torch.Tensor) and isinstance(now, torch.Tensor)
                if rounded and now.dtype != saved.dtype and now.shape == saved.shape:
                    if self.obj.state.get(parameter, {}).get(key) is not now:
                        raise StateError(f"{self.name}.load_state_dict() changes {key}'s dtype")
                    self.obj.state[parameter][key] = saved


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def group_sizes(groups: Iterable[Mapping[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def group_options(group: dict[str, Any]) -> dict[str, Any]:
    # The names carry wrapper prefixes, and the script has just set them.
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _are_same(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> bool:
    """Whether two tables hold the very same keys and values, in the same order."""
    ours, theirs = ([*table, *table.values()] for table in (first, second))
    return len(ours) == len(theirs) and all(map(is_, ours, theirs))


def _can_be_filled(value: Any, parameter: torch.Tensor) -> bool:
    if is_dtensor(parameter):
        if not (is_dtensor(value) and value.shape == parameter.shape):
            return False
        if (value.device_mesh, value.placements) != (parameter.device_mesh, parameter.placements):
            return False
        value, parameter = local_data(value), local_data(parameter)
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided
    return bool(is_plain and (value.ndim or value.is_cuda) and _has_own_elements(value, parameter))


def _storage_address(tensor: torch.Tensor) -> int:
    data = local_data(tensor)
    return (
        0
        if is_dtensor(tensor) and type(data) is not torch.Tensor
        else data.untyped_storage().data_ptr()
    )


def _has_own_elements(value: torch.Tensor, parameter: torch.Tensor) -> bool:
    """Whether it is contiguous or laid out like its parameter, and so is no expanded view."""
    is_alike = value.shape == parameter.shape and value.stride() == parameter.stride()
    return value.is_contiguous() or is_alike


def _alike(current: Any, saved: Any) -> bool:
    are_tensors = isinstance(current, torch.Tensor) and isinstance(saved, torch.Tensor)
    return are_tensors and tensor_meta(current) == tensor_meta(saved)


def _decode_state(
    node: Node,
    parameter: torch.Tensor,
    options: dict[str, Any],
    targets: Targets,
    reusable: Mapping[str, torch.Tensor],
) -> Any:
    """Decodes one parameter's state, onto the device and sharding that the optimizer expects."""
    counts_on_device = options.get("fused") or options.get("capturable")

    def allocate(ref: TensorRef) -> torch.Tensor:
        present, wanted = reusable.get(ref.key), (tuple(ref.shape), ref.dtype, parameter.device)
        if present is not None and tensor_meta(present) == wanted:
            targets.in_place(ref, present)
            return present
        elementwise = len(ref.shape) == parameter.ndim > 0
        shard = ref.distributed or (elementwise and not targets.saved_sharded)
        like = parameter if shard or not is_dtensor(parameter) else None
        is_count = not ref.shape and (parameter.ndim > 0 or ref.key.endswith(".step"))
        on_host = is_count and ref.device_type == "cpu" and not counts_on_device
        return targets.new_tensor(ref, like, torch.device("cpu") if on_host else parameter.device)

    return decode(node, allocate)
