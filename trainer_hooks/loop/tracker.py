"""Tracks where a script is in its loops, and what it does to its state outside its steps.

A restart runs the script from the top, so code between steps may be skipped or repeated. Inside
`run.epochs()` the effects of such code are undone where needed, so that they happen exactly once.
Elsewhere they are reported.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from trainer_hooks.data_source import is_data_source
from trainer_hooks.internals import frame_variables
from trainer_hooks.state import Snapshotter, StateError
from trainer_hooks.state.between_steps.backup import StateBackup
from trainer_hooks.state.between_steps.preamble import plain_values, rewind, variable_digests
from trainer_hooks.state.interface import EpochPreamble, LoopPosition, Notify, listed


class LoopTracker:
    """Told by `Run` of the start and end of each epoch, loop of steps, and step."""

    def __init__(self, snapshotter: Snapshotter, notify: Notify, is_saved: bool) -> None:
        """Make it once the state is restored. `is_saved` is False in an unsupervised run."""
        self.epoch: int | None = None  # whose body is running
        self._snapshotter, self._notify, self._is_saved = snapshotter, notify, is_saved
        self._inventory = snapshotter.inventory
        self._resumed_loop = self.position.loop
        self._resumed: StateBackup | None = None  # the state as restored, while the body catches up
        self._between: StateBackup | None = None  # the state as the last loop left it
        self._cut_short: StateBackup | None = None
        self._caller: tuple[FrameType | None, dict[str, int]] = None, {}  # and its variables' ids
        self._found: dict[tuple[str, str], bytes] = {}  # as the epoch's body began
        self._has_warned = self._ran_out = self._was_broken_off = False

    @property
    def position(self) -> LoopPosition:
        return self._inventory.position

    def _move(self, **changes: int) -> None:
        self._inventory.position = self.position._replace(**changes)

    def _back_up(self) -> StateBackup | None:
        try:
            return StateBackup(self._inventory) if self._is_saved else None
        except StateError:  # the next snapshot reports it
            return None

    def epochs_begin(self, finished: int) -> None:
        """`finished` is the count to start from, if the job has not used `run.epochs()` before."""
        self._check_between()
        if self.position.epochs is None:
            self._move(epochs=finished)

    def epoch_begins(self, caller: FrameType | None) -> None:
        """Notes the values that the body finds. A resumed epoch gets those it first found."""
        self.epoch, self._ran_out = self.position.epochs, False
        self._move(loop=0)
        if not self._is_saved:
            return
        self._caller = caller, {name: id(value) for name, value in frame_variables(caller).items()}
        self._resumed = self._back_up() if self._resumed_loop else None
        if self._resumed:
            rewind(self._inventory, self._inventory.preamble)
        else:
            self._found = plain_values(self._inventory)

    def _note_preamble(self, caller: FrameType | None) -> None:
        """Records what the body has done before its first steps, and warns if a rerun differs.

        `caller` runs the loop of steps, and may be a function that the body calls.
        """
        inventory, (body, before) = self._inventory, self._caller
        variables = {k: v for k, v in frame_variables(body).items() if before.get(k) != id(v)}
        variables |= frame_variables(caller) if caller is not body else {}
        digests = variable_digests(inventory, variables)
        changed, at_first = inventory.preamble
        if self._resumed is None:
            now = plain_values(inventory)
            changed = tuple((*at, data) for at, data in self._found.items() if now.get(at) != data)
        elif other := [name for name, digest in at_first if digests.get(name, digest) != digest]:
            self._notify(
                "inexact",
                f"epoch {self.epoch} resumes with other values in the variables that it sets "
                f"before its steps: {listed(other)}; keep those that matter in the state",
            )
        inventory.preamble = EpochPreamble(changed, tuple(digests.items()))
        self._caller, self._found = (None, {}), {}

    def epoch_ends(self, was_left: bool, raised: bool = False) -> None:
        """Counts the epoch as done, unless it raised or was left before its steps had run out."""
        if self.epoch is not None and not raised and (self._ran_out or not was_left):
            self._move(epochs=self.epoch + 1, loop=0)
            self._inventory.preamble = EpochPreamble()
        self.epoch, self._resumed, self._resumed_loop = None, None, 0

    def epochs_end(self) -> None:
        self._between = self._back_up()

    def steps_begin(self, caller: FrameType | None) -> None:
        """Counts the loop. In a resumed epoch, it undoes what the body has done a second time."""
        self._move(visit=self.position.visit + 1)
        if self.epoch is None:
            self._check_between()
            return
        self._move(loop=self.position.loop + 1)
        self._ran_out = False
        if self._is_saved and self.position.loop == 1:
            self._note_preamble(caller)
        # The restored state has had what the body does before this loop, and has now had it twice.
        is_replay = self._resumed is not None and self.position.loop <= self._resumed_loop
        if is_replay and self._resumed and (twice := self._resumed.roll_back()):
            self._notify(
                "inexact",
                f"epoch {self.epoch} resumes, and what it does to {listed(twice)} before its steps "
                "is done again; do that at the end of the epoch before",
            )
        if self.position.loop >= self._resumed_loop:
            self._resumed = None

    @contextmanager
    def replaying(self, name: str) -> Iterator[None]:
        restored = self._back_up()
        yield
        if restored and (twice := restored.roll_back()):
            self._notify("inexact", f"what {name} does to {listed(twice)} is repeated by a restart")

    def step_ends(self) -> None:
        if self.position.visit:
            self._move(visit=0)

    def steps_end(self, ran_out: bool) -> None:
        self._ran_out = ran_out
        if self.epoch is None:
            self._between = self._back_up()
        elif not ran_out and self._cut_short is None:
            self._cut_short = self._back_up()

    def broken_off(self) -> None:
        """Notes that `break` has left a loop of steps or of epochs."""
        if self.epoch is None:
            self._between, self._was_broken_off = self._back_up(), True

    def _check_between(self) -> None:
        """Warns of what a restart would get wrong between the last loop and this one."""
        if self._was_broken_off:
            self._notify(
                "inexact",
                "a loop follows one that `break` ended, and a restart would enter that one again "
                "if its count is not reached; skip it by a flag in the state, or use run.epochs()",
            )
        between, self._between = self._between, None
        changes = between.changes() if between and not self._has_warned else {}
        # A step that ended with `break` moves its loader on only now.
        changes = {e: keys for e, keys in changes.items() if not e or not is_data_source(e.obj)}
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
        """Wraps the last snapshot, and makes it hold the state as `run.stop()` left it.

        The rest of an epoch that was cut short has run since, and will run again on a resume.
        """
        # What one rank does to its weights after training is no corruption. If a variable holds
        # the loop, its `break` goes unseen, and so would that.
        trained = (*self._inventory.modules, *self._inventory.optimizers)
        changed = self._between.changes() if self._between else trained
        self._inventory.is_edited = any(entry in changed for entry in trained)
        if self._cut_short is None or not (changes := self._cut_short.changes()):
            yield
            return
        later = StateBackup(self._inventory)
        twice = self._cut_short.roll_back()
        if names := [entry.name for entry in changes if entry]:
            self._notify(
                "inexact" if twice else "deferred",
                f"run.stop() cut an epoch short, so {', '.join(names)} is saved as it was then, "
                "for the epoch's end to take effect once when the job resumes"
                + f"; that is not possible for {listed(twice)}"
                * bool(twice),
            )
        try:
            yield
        finally:
            later.roll_back()
