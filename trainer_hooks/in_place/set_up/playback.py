"""Records the results of a member's set-up collectives, and plays them back to a standby.

A result is played only if every rank of the standby's group would have got it. Any other is in
doubt until the set-up ends, and must then lie in a tensor that the restore overwrites. Barriers
are left out altogether, as ranks call them at different lines.
"""

import weakref
from collections import defaultdict, deque
from typing import NamedTuple, NoReturn, Self

import torch
import torch.distributed as dist
import xxhash

from trainer_hooks.in_place.internals.callers import collective_caller
from trainer_hooks.in_place.set_up.recording import (
    KIB,
    MIB,
    CannotJoin,
    Recording,
    Result,
    bytes_of,
    digest_of,
    digest_of_text,
    fill,
    size_of,
)
from trainer_hooks.in_place.set_up.weights import (
    MAX_HASHED,
    MovedWeights,
    Restored,
    is_in_a_module,
    storage_of,
)
from trainer_hooks.in_place.world import Collective, World
from trainer_hooks.state.entries.inventory import Inventory

MAX_RESULTS, MAX_SITES = 20_000, 2_000
SMALL = 64 * KIB
# Bytes of results. Small ones have room of their own, so that no weights crowd out a seed.
ROOM = {"small": 4 * MIB, "large": 12 * MIB, "weights": 2 * MIB}

_ALONE = "have every rank compute or load the value itself, or put the tensor in the state"
_PARTICULAR = f"gives each rank a result of its own; {_ALONE}"
_TOO_LARGE = f"has a result that is too large to record; {_ALONE}"
_UNRECORDED = (
    "matches no collective of the members' set-up; have every rank make the same calls, whatever "
    "the size of the world or the files that it finds"
)


class _Seen:
    """A collective in the terms that a member and a standby share."""

    def __init__(self, collective: Collective, world: World) -> None:
        self.caller = caller = collective_caller()
        self.inputs, self.outputs = collective.inputs, collective.outputs
        self.name, group = collective.name, collective.group
        kind = self.name.replace("_", "")
        self.rank, self.size = group.rank(), group.size()
        is_whole = self.size == world.size
        self.group = 0 if is_whole else digest_of_text(dist.get_process_group_ranks(group))
        self.is_root = caller.root == self.rank
        self.is_gathered = kind.startswith("allgather")
        self.is_sum = kind.startswith("allreduce") and caller.is_sum
        self.is_common = kind.startswith(("broadcast", "allreduce", "allgather"))
        # Which ranks make these calls, or get anything from them, says nothing about a standby.
        self.is_one_sided = kind.startswith(("recv", "gather")) or kind == "reduce"
        self.has_result = size_of(self.outputs) > 0 and (kind != "reduce" or self.is_root)
        self.is_weights = bool(caller.owners) and not caller.is_pickle
        self.is_dense = all(tensor.layout == torch.strided for tensor in self.outputs)
        # Under `distribute_tensor`, the part of its own tensor that this rank would be sent.
        has_chunk = caller.whole is not None and len(caller.chunks) == self.size
        self.chunk = caller.chunks[self.rank] if has_chunk else None
        self.site = f"{digest_of_text(caller.lines):x}"
        self.line = caller.lines[0][-80:] if caller.lines else "an unknown line"
        self.where = f"{caller.function[:40] or self.name} at {self.line}"
        parts = self.inputs if self.is_gathered else self.outputs
        self.form = digest_of_text([(tensor.dtype, tuple(tensor.shape)) for tensor in parts])

    @property
    def is_playable_weights(self) -> bool:
        return self.is_common and not self.group and size_of(self.outputs) <= ROOM["weights"]


class Doubt(NamedTuple):
    """A result that does no harm only if it lies in the state's tensors."""

    reason: str
    storages: list[weakref.ref[torch.UntypedStorage] | None]

    @classmethod
    def about(cls, seen: _Seen, reason: str) -> Self:
        storages = [None] if seen.caller.is_pickle else map(storage_of, seen.outputs)
        references = {id(s): None if s is None else weakref.ref(s) for s in list(storages)}
        return cls(f"{seen.where} {reason}", list(references.values()))

    def stands(self, restored: Restored) -> bool:
        return not all(storage and restored.holds(storage()) for storage in self.storages)


class Recorder:
    """A member's side. It never raises, as training does not depend on it."""

    def __init__(self, world: World, recording: Recording) -> None:
        self._world, self._recording = world, recording
        self._room, self._hashable = dict(ROOM), MAX_HASHED
        self._sites: dict[str, int] = {}
        self._weights = MovedWeights()
        self._doubts: list[Doubt] = []

    def observe(self, collective: Collective) -> None:
        if self._recording.no_joins:  # as at last in a script that never enters `supervise`
            self._world.observer = None
            return
        if not collective.outputs or "barrier" in collective.name:
            return
        try:
            self._record(_Seen(collective, self._world))
        except Exception as error:
            self._recording.no_joins = f"a {collective.name} could not be recorded: {error!r:.300}"

    def finish(self, inventory: Inventory) -> None:
        recording, restored = self._recording, Restored(inventory)
        recording.rank = self._world.rank
        try:
            reasons = (doubt.reason for doubt in self._doubts if doubt.stands(restored))
            recording.no_joins = recording.no_joins or next(reasons, "")
            if not recording.no_joins:
                self._weights.record(restored, recording)
        except Exception as error:
            recording.no_joins = f"the set-up's weights could not be recorded: {error!r:.300}"
        if recording.no_joins:
            recording.results = []
        self._doubts = []

    def _record(self, seen: _Seen) -> None:
        if seen.caller.is_shape_check or seen.is_one_sided or not seen.has_result:
            return
        if seen.is_weights:
            self._weights.add(seen.caller.owners, seen.where)
            if not seen.is_playable_weights or len(self._recording.results) > MAX_RESULTS // 2:
                return
        elif not seen.is_common and seen.chunk is None:
            if seen.size > 1:
                self._doubt(seen, _PARTICULAR)
            return
        is_new = seen.site not in self._sites
        if len(self._recording.results) >= MAX_RESULTS or len(self._sites) + is_new > MAX_SITES:
            self._doubt(seen, "comes after more collectives than can be recorded; make fewer")
            return
        if is_new:
            self._sites[seen.site] = len(self._sites)
            self._recording.sites.append(seen.site)
            self._recording.lines.append(seen.where)
        result = Result(self._sites[seen.site], seen.name, seen.group, seen.size, seen.form)
        result.is_source, result.is_weights = seen.is_root, seen.is_weights
        self._recording.results.append(result)
        if seen.chunk is not None and seen.caller.whole is not None:
            if self._may_hash([seen.caller.whole]) and torch.equal(seen.chunk, seen.outputs[0]):
                result.digest = digest_of([seen.caller.whole])
        elif seen.is_dense:
            self._keep(seen, result)

    def _keep(self, seen: _Seen, result: Result) -> None:
        """Keeps the result's bytes if there is room, and otherwise its digest."""
        size = size_of(seen.outputs)
        kind = "weights" if seen.is_weights else "small" if size <= SMALL else "large"
        if size <= self._room[kind]:
            result.data = data = bytes_of(seen.outputs)
            if seen.is_gathered and data == (own := bytes_of(seen.inputs)) * seen.size:
                result.data, result.repeats = own, True
            self._room[kind] -= len(result.data)
        elif not seen.is_weights and not seen.caller.is_pickle and self._may_hash(seen.outputs):
            result.digest = digest_of(seen.outputs)
        elif not seen.is_weights and not seen.group:
            self._doubt(seen, _TOO_LARGE)

    def _may_hash(self, tensors: list[torch.Tensor]) -> bool:
        if (size := size_of(tensors)) > self._hashable:
            return False
        self._hashable -= size
        return True

    def _doubt(self, seen: _Seen, reason: str) -> None:
        if not seen.is_weights and len(self._doubts) < MAX_RESULTS:  # a standby finds the rest
            self._doubts.append(Doubt.about(seen, reason))


class Player:
    """A standby's side."""

    def __init__(self, world: World, recording: Recording) -> None:
        self._world, self._recording = world, recording
        self._problem, self.caveat = recording.no_joins, ""
        self._weights = MovedWeights()
        self._doubts: list[Doubt] = []
        # These hold positions in the recording.
        self._by_site: dict[tuple[str, str, bool], deque[int]] = defaultdict(deque)
        self._in_order: deque[int] = deque()  # the script's, over the whole world
        self._used: set[int] = set()
        self._has_branched, self._unmatched = False, ""
        for index, result in enumerate(recording.results):
            key = recording.sites[result.site], result.name, result.is_weights
            self._by_site[key].append(index)
            if not result.group and not result.is_weights:
                self._in_order.append(index)

    def play(self, collective: Collective) -> None:
        if self._problem:
            self._fail(self._problem)
        if not collective.outputs or "barrier" in collective.name:
            return
        seen = _Seen(collective, self._world)
        if seen.caller.is_shape_check or not seen.has_result:
            return  # The stand-ins agree with this rank. Fingerprints compare the models later.
        if seen.is_weights:
            result = self._take(seen) if seen.is_playable_weights else None
            if seen.size > 1 and self._apply(seen, result):
                self._weights.add(seen.caller.owners, seen.where)
            return
        is_recorded = seen.is_common or seen.chunk is not None
        result = self._take(seen) if is_recorded else None
        if seen.size == 1:
            if seen.name == "scatter":  # of objects, whose stand-ins are not this rank's own
                seen.outputs[0].detach().copy_(seen.inputs[0])
            return
        if not (reason := self._apply(seen, result)):
            return
        doubt = Doubt.about(seen, reason if is_recorded else _PARTICULAR)
        # The script must not go on with a made-up object, count or seed.
        is_number = size_of(seen.outputs) <= 8 and not seen.outputs[0].is_floating_point()
        if seen.caller.is_pickle or (is_number and not is_in_a_module(seen.outputs[0])):
            self._fail(doubt.reason)
        self._doubts.append(doubt)

    def finish(self, inventory: Inventory) -> None:
        restored = Restored(inventory)
        reasons = (doubt.reason for doubt in self._doubts if doubt.stands(restored))
        problem = self._problem or next(reasons, "") or self._left_out()
        if problem := problem or self._weights.check(restored, self._recording):
            self._fail(problem)
        self._doubts = []

    def refuse(self, collective: Collective) -> None:
        """Plays a collective that comes after the set-up, and before the standby has connected."""
        if "barrier" not in collective.name and collective.group.size() > 1:
            self._fail(
                f"{_Seen(collective, self._world).where} comes between supervise() and the first "
                "step, where a joining host is still alone; move it before supervise()"
            )

    def _fail(self, problem: str) -> NoReturn:
        self._problem = self._problem or problem  # for `finish`, if the script catches the error
        raise CannotJoin(self._problem)

    def _take(self, seen: _Seen) -> Result | None:
        """Returns the next result from the same lines, or else the next of all if it may be it."""
        results = self._recording.results
        index = self._first_unused(self._by_site[seen.site, seen.name, seen.is_weights])
        if index is None and not seen.group and not seen.is_weights:
            index = self._first_unused(self._in_order)
            if index is None or not self._may_be_branch(seen, results[index]):
                self._unmatched = self._unmatched or seen.where
                return None
            self._has_branched = True
        if index is None:
            return None
        self._used.add(index)
        return results[index]

    def _may_be_branch(self, seen: _Seen, result: Result) -> bool:
        """Whether a test of the rank can explain that the same call came from other lines."""
        if (result.name, result.form) != (seen.name, seen.form):
            return False
        is_same_line = self._recording.lines[result.site] == seen.where
        return result.is_source or seen.is_root or (is_same_line and self._recording.rank == 0)

    def _first_unused(self, queue: deque[int]) -> int | None:
        while queue and queue[0] in self._used:
            queue.popleft()
        return queue[0] if queue else None

    def _left_out(self) -> str:
        """Says if the standby skipped or added a call, so that one may have another's result."""
        if self._has_branched and self._unmatched:
            return f"{self._unmatched} {_UNRECORDED}"
        results = self._recording.results
        played = {results[index].site for index in self._used if not results[index].is_weights}
        for index, result in enumerate(results):
            is_skipped = index not in self._used and not result.is_weights and not result.group
            if is_skipped and (self._has_branched or result.site in played):
                return (
                    f"the members' set-up called {self._recording.lines[result.site]} more often "
                    "than this host's did; have every rank make the same calls, whatever the size "
                    "of the world or the files that it finds"
                )
        return ""

    def _apply(self, seen: _Seen, result: Result | None) -> str:
        """Gives the outputs their right values, or returns why it cannot."""
        if seen.chunk is not None and seen.caller.whole is not None:
            if seen.is_weights or not result or result.digest != digest_of([seen.caller.whole]):
                return f"scatters a tensor that is not known to be the same on all ranks; {_ALONE}"
            seen.outputs[0].detach().copy_(seen.chunk)
            return ""
        if result is None or result.form != seen.form or not seen.is_dense:
            return _UNRECORDED
        if obstacle := self._obstacle(seen, result):
            return "" if self._has_already(seen, result) else obstacle
        assert result.data is not None
        fill(seen.outputs, result.data * (seen.size if result.repeats else 1))
        if seen.is_sum and result.size != seen.size:
            if any(t.is_floating_point() and bool(t.frac().any()) for t in seen.outputs):
                return (
                    f"sums fractions over {seen.size} ranks, and the members' did over "
                    f"{result.size}, so a mean would be wrong; {_ALONE}"
                )
            self.caveat = self.caveat or (
                f"a joining host sets up in a world of {seen.size}, and {seen.where} gives it the "
                f"sum that the members got in a world of {result.size}"
            )
        return ""

    def _obstacle(self, seen: _Seen, result: Result) -> str:
        """Returns why the recorded bytes cannot simply be played, if so."""
        if result.group != seen.group:
            return f"is over a group of which the recording rank was no part; {_ALONE}"
        if seen.is_root:
            return "has a joining rank as its source; send the value from rank 0"
        if seen.is_gathered and result.size != seen.size:
            return (
                f"gathers from {seen.size} ranks, and the members' did from {result.size}; "
                "start the job on more hosts, or do without it"
            )
        return _TOO_LARGE if result.data is None else ""

    def _has_already(self, seen: _Seen, result: Result) -> bool:
        """Whether this rank's own values, which stand in for the result, are the recorded ones."""
        # An empty tensor, waiting for its own group's value, may equal another group's by chance.
        is_receiver = not seen.is_root and result.group != seen.group
        if is_receiver and not any(tensor.any() for tensor in seen.outputs):
            return False
        if seen.is_sum and result.group != seen.group:
            return False
        if seen.caller.is_pickle and not seen.is_gathered:  # its stand-in is a pickled None
            return False
        digest = result.digest if result.data is None else xxhash.xxh3_64_intdigest(result.data)
        return digest is not None and digest == digest_of(
            seen.inputs if result.repeats else seen.outputs
        )
