"""Where a script is in its loops, and the care of what it does to its state between steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from trainer_hooks.internals import frame_variables
from trainer_hooks.loader import ElasticLoader
from trainer_hooks.state import Snapshotter, StateError
from trainer_hooks.state.interface import Notify, Opening, Position, listed
from trainer_hooks.state.opening import plain_values, rewind, variable_digests
from trainer_hooks.state.stash import Stash


class Loops:
    def __init__(self, snapshotter: Snapshotter, notify: Notify, is_saved: bool) -> None:
        """Made once the state is restored."""
        self.epoch: int | None = None  # whose body is running
        self._snapshotter, self._notify, self._is_saved = snapshotter, notify, is_saved
        self._inventory = snapshotter.inventory
        self._resumed_loop = self.position.loop
        self._resumed: Stash | None = None  # the state as restored, while the body catches up
        self._between: Stash | None = None  # the state as the last loop left it
        self._cut_short: Stash | None = None
        self._caller: tuple[FrameType | None, dict[str, int]] = None, {}  # and its variables' ids
        self._found: dict[tuple[str, str], bytes] = {}  # as the epoch's body began
        self._has_warned = self._ran_out = self._was_broken_off = False

    @property
    def position(self) -> Position:
        return self._inventory.position

    def _move(self, **changes: int) -> None:
        self._inventory.position = self.position._replace(**changes)

    def _stash(self) -> Stash | None:
        try:
            return Stash(self._inventory) if self._is_saved else None
        except StateError:  # the next snapshot reports it
            return None

    def epochs_begin(self, finished: int) -> None:
        """`finished` counts for a job that has not used `run.epochs()` before."""
        self._check_between()
        if self.position.epochs is None:
            self._move(epochs=finished)

    def epoch_begins(self, caller: FrameType | None) -> None:
        self.epoch, self._ran_out = self.position.epochs, False
        self._move(loop=0)
        if not self._is_saved:
            return
        self._caller = caller, {name: id(value) for name, value in frame_variables(caller).items()}
        self._resumed = self._stash() if self._resumed_loop else None
        if self._resumed:
            rewind(self._inventory, self._inventory.opening)
        else:
            self._found = plain_values(self._inventory)

    def _note_opening(self, caller: FrameType | None) -> None:
        """At an epoch's first loop of steps, which may be in a function that its body calls."""
        inventory, (body, before) = self._inventory, self._caller
        variables = {k: v for k, v in frame_variables(body).items() if before.get(k) != id(v)}
        variables |= frame_variables(caller) if caller is not body else {}
        digests = variable_digests(inventory, variables)
        changed, at_first = inventory.opening
        if self._resumed is None:
            now = plain_values(inventory)
            changed = tuple((*at, data) for at, data in self._found.items() if now.get(at) != data)
        elif other := [name for name, digest in at_first if digests.get(name, digest) != digest]:
            self._notify(
                "inexact",
                f"epoch {self.epoch} resumes with other values in the variables that it sets "
                f"before its steps: {listed(other)}; keep those that matter in the state",
            )
        inventory.opening = Opening(changed, tuple(digests.items()))
        self._caller, self._found = (None, {}), {}

    def epoch_ends(self, was_left: bool, raised: bool = False) -> None:
        """An epoch that was left early counts if its steps had run out."""
        if self.epoch is not None and not raised and (self._ran_out or not was_left):
            self._move(epochs=self.epoch + 1, loop=0)
            self._inventory.opening = Opening()
        self.epoch, self._resumed, self._resumed_loop = None, None, 0

    def epochs_end(self) -> None:
        self._between = self._stash()

    def steps_begin(self, caller: FrameType | None) -> None:
        self._move(visit=self.position.visit + 1)
        if self.epoch is None:
            self._check_between()
            return
        self._move(loop=self.position.loop + 1)
        self._ran_out = False
        if self._is_saved and self.position.loop == 1:
            self._note_opening(caller)
        # The restored state has had what the body does before this loop, and has now had it twice.
        is_replay = self._resumed is not None and self.position.loop <= self._resumed_loop
        if is_replay and self._resumed and (twice := self._resumed.put_back()):
            self._notify(
                "inexact",
                f"epoch {self.epoch} resumes, and what it does to {listed(twice)} before its steps "
                "is done again; do that at the end of the epoch before",
            )
        if self.position.loop >= self._resumed_loop:
            self._resumed = None

    def step_ends(self) -> None:
        if self.position.visit:
            self._move(visit=0)

    def steps_end(self, ran_out: bool) -> None:
        self._ran_out = ran_out
        if self.epoch is None:
            self._between = self._stash()
        elif not ran_out and self._cut_short is None:
            self._cut_short = self._stash()

    def broken_off(self) -> None:
        """A loop of either kind was left by `break`."""
        if self.epoch is None:
            self._between, self._was_broken_off = self._stash(), True

    def _check_between(self) -> None:
        if self._was_broken_off:
            self._notify(
                "inexact",
                "a loop follows one that `break` ended, and a restart would enter that one again "
                "if its count is not reached; skip it by a flag in the state, or use run.epochs()",
            )
        between, self._between = self._between, None
        changes = between.changes() if between and not self._has_warned else {}
        # A step that ended with `break` moves its loader on only now.
        changes = {
            e: keys for e, keys in changes.items() if not e or type(e.obj) is not ElasticLoader
        }
        if not changes:
            return
        self._has_warned = True
        names = [n for entry, keys in changes.items() for n in ([entry.name] if entry else keys)]
        self._notify(
            "inexact",
            f"the script changes {', '.join(names)} between two loops of steps, where a restart "
            "may skip or repeat that; inside run.epochs() it would happen exactly once",
        )

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """Around the last snapshot."""
        # What one rank does to its weights after training is no corruption. If a variable holds
        # the loop, its `break` goes unseen, and so would that.
        trained = (*self._inventory.modules, *self._inventory.optimizers)
        changed = self._between.changes() if self._between else trained
        self._inventory.is_edited = any(entry in changed for entry in trained)
        if self._cut_short is None or not (changes := self._cut_short.changes()):
            yield
            return
        later = Stash(self._inventory)
        twice = self._cut_short.put_back()
        if names := [entry.name for entry in changes if entry]:
            self._notify(
                "inexact" if twice else "deferred",
                f"run.stop() cut an epoch short, so {', '.join(names)} is saved as it was then, "
                "for the epoch's end to take effect once when the job resumes"
                + f"; it cannot be for {listed(twice)}"
                * bool(twice),
            )
        try:
            yield
        finally:
            later.put_back()
