"""Prepares a trainer's process, before the script makes its first process group."""

from contextlib import closing
from functools import cache
from typing import NamedTuple

from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.trainer import Contact, Recorded, WantsRecording
from trainer_hooks.in_place.set_up.set_up import SetUp
from trainer_hooks.in_place.world import World, install
from trainer_hooks.links.contact import find_contact

RECORDING_S = 60.0


class Prepared(NamedTuple):
    world: World
    set_up: SetUp


@cache
def prepare() -> Prepared:
    """Makes process groups replaceable, and starts to record the set-up or to play one back."""
    contact = find_contact()
    assert contact is not None
    world = install(contact)
    return Prepared(world, SetUp(world, _recording(contact) if contact.stands_by else None))


def _recording(contact: Contact) -> bytes:
    with closing(BlockingChannel.connect(f"\0{contact.launcher_socket}")) as channel:
        channel.send(WantsRecording(contact.generation, contact.local_rank))
        recorded: Recorded = channel.receive(Recorded, RECORDING_S)
    return recorded.data
