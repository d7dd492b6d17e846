"""How a trainer finds its launcher."""

import os
from contextlib import closing, suppress

import msgspec

from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.framing import Disconnected
from ftd.protocol.trainer import CONTACT_VARIABLE, Contact, Imported
from trainer_hooks.state import Place


def find_contact() -> Contact | None:
    """Returns what the launcher put in the environment, or None if there is no launcher."""
    variable = os.environ.get(CONTACT_VARIABLE)
    return msgspec.json.decode(variable, type=Contact) if variable else None


def place_of(contact: Contact | None) -> Place:
    if contact is None:
        return Place(0, 1, 0, 1)
    return Place(contact.rank, contact.world_size, contact.local_rank, contact.local_world_size)


def announce_hooks() -> None:
    """Tells the launcher that the script will use the hooks, so planned changes wait for it."""
    if contact := find_contact():
        address = f"\0{contact.launcher_socket}"
        with suppress(Disconnected), closing(BlockingChannel.connect(address)) as channel:
            channel.send(Imported(contact.generation))
