"""Lets a spare run the script's set-up alone, from what a member noted of its own."""

import msgspec

from trainer_hooks.in_place.set_up.playback import Player, Recorder
from trainer_hooks.in_place.set_up.recording import CannotJoin, Recording
from trainer_hooks.in_place.set_up.warm_up import Watcher, warm_up
from trainer_hooks.in_place.world import World
from trainer_hooks.state.entries.inventory import Inventory

__all__ = ["CannotJoin", "SetUp"]


class SetUp:
    """The part of a process's life before `supervise`. Make it right after `world.install`.

    A member, which has no `recorded`, records the results of its collectives. A standby has them
    played back. Any collective of a standby's may raise `CannotJoin`, and so may `ends`.
    """

    def __init__(self, world: World, recorded: bytes | None) -> None:
        self._world, self._recorded = world, recorded
        self._recording = Recording()
        self._recorder: Recorder | None = None
        self._player: Player | None = None
        self._watcher: Watcher | None = None
        self._caveats: list[str] = []
        self._has_ended = False
        if recorded is None:
            self._recorder = Recorder(world, self._recording)
            world.observer = self._recorder.observe
            return
        try:
            self._recording = msgspec.msgpack.decode(recorded, type=Recording)
        except msgspec.DecodeError as error:
            raise CannotJoin(
                f"the recording of the job's set-up cannot be read ({error}); run the same "
                "release of ftd on every host"
            ) from None
        self._player = Player(world, self._recording)
        world.player = self._player.play

    @property
    def no_joins(self) -> str:
        """Why no host can use the recording. It is known once the set-up has ended."""
        return self._recording.no_joins

    @property
    def caveat(self) -> str:
        """What a join will not get right or cheap, though it goes ahead."""
        return "; ".join(filter(None, [self._recording.caveat, *self._caveats]))

    def ends(self, inventory: Inventory) -> None:
        """Call it on entering `supervise`, before any restore."""
        if self._has_ended:
            return
        if self._recorder:
            self._world.observer = None
            self._recorder.finish(inventory)
            self._watcher = Watcher(inventory, self._recording)
        elif self._player:
            self._player.finish(inventory)
            self._world.player = None
            self._caveats = [self._player.caveat, warm_up(inventory, self._recording)]
            self._world.player = self._player.refuse
        self._has_ended = True

    def first_step_ends(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.close()
            if any(h.is_rank_compiled or h.is_size_compiled for h in self._world.handles):
                self._caveats.append(
                    "compiled code reads a rank or the size of a group, so it is compiled again "
                    "when that changes; pass the number in as a tensor"
                )

    def encode(self) -> bytes:
        """Returns the recording, of at most 24 MiB. It is whole after the first step."""
        return self._recorded or msgspec.msgpack.encode(self._recording)
