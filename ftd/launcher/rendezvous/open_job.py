"""What a launcher settles before it takes part: its job, its key and its address."""

import hashlib
import secrets
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from ftd.errors import FtdError
from ftd.launcher.processes.script import Placement, UserScript
from ftd.launcher.rendezvous.discovery import CommandIdentity
from ftd.launcher.rendezvous.salvage import salvage
from ftd.launcher.torchrun.logs import LogOptions
from ftd.network import default_address, is_loopback, listen_on, resolve, source_towards
from ftd.protocol.job.launcher import StartFrom
from ftd.protocol.records import Address, Created, Launch, Settings, View
from ftd.store.base import KEY_NAME, Store, StoreError
from ftd.store.catalog import find_checkpoint
from ftd.store.checkpoints import read_manifest
from ftd.store.directory import folder_of
from ftd.store.ledger import Ledger
from ftd.store.opening import check_store, claim_store, open_store

KEY_BYTES = 32


@dataclass(frozen=True)
class LaunchOptions:
    script: UserScript
    settings: Settings
    store: str
    run_id: str
    family: CommandIdentity | None  # if the hosts have yet to agree on `run_id`
    node_name: str
    nproc: int
    node_rank: int | None
    local_addr: str | None
    endpoint: Address | None
    master_port: int  # wished for, or 0
    socket: str
    warm: bool
    role: str
    placement: Placement
    logs: LogOptions
    signals: tuple[str, ...]
    shutdown_timeout: float | None

    @property
    def launch(self) -> Launch:
        arguments = ascii(self.script.arguments).encode()
        endpoint = "{}:{}".format(*self.endpoint) if self.endpoint else ""
        return Launch(hashlib.blake2b(arguments, digest_size=8).hexdigest(), endpoint)


async def open_job(
    store: Store,
    ledger: Ledger,
    name: str,
    resume_from: str | None = None,
    say: Callable[[str], None] = lambda message: None,
) -> tuple[View, bytes]:
    """Creates the job unless another host has, and returns its ledger and its key."""
    await claim_store(store, KEY_NAME)
    await check_store(store)
    first_seq = await salvage(store, ledger, resume_from, say)
    key = await store.get(KEY_NAME)
    if key is None:
        await store.create(KEY_NAME, secrets.token_bytes(KEY_BYTES), private=True)
        key = await store.get(KEY_NAME)
    if key is None or len(key) != KEY_BYTES:
        raise StoreError(f"{store.location}/{KEY_NAME} is damaged; with the job stopped, delete it")
    if first_seq is not None:
        await ledger.begin(first_seq, Created(str(uuid.uuid4()), name))
    assert ledger.view is not None
    return ledger.view, key


async def find_start(store: Store, view: View, which: str | None) -> StartFrom | None:
    """Resolves --resume-from: a step or folder of this job, or any checkpoint folder's path."""
    if which is None or which == view.state.settings.resume_from:
        return None  # the job has gone back there already, and may since have pruned it
    origin, found, name = which.rstrip("/").rpartition("/checkpoints/")
    if found and "://" not in origin:
        origin = folder_of(origin)
    if found and origin != store.location:
        async with open_store(origin) as other:
            manifest = await read_manifest(other, f"checkpoints/{name}")
        return StartFrom(manifest.snapshot, f"checkpoints/{name}", origin)
    entry = await find_checkpoint(store, name)
    return StartFrom(entry.commit.snapshot, entry.commit.folder, store.location * entry.foreign)


def listen(options: LaunchOptions, view: View) -> socket.socket:
    address = resolve(options.local_addr) if options.local_addr else _route(options, view)
    try:
        return listen_on(address)
    except OSError as error:
        raise FtdError(
            f"cannot listen on {address} ({error.strerror}); "
            "--local-addr must be an address of this host"
        ) from None


def _route(options: LaunchOptions, view: View) -> str:
    """The host's name may resolve to loopback or to nothing, so it is never asked."""
    if options.settings.nnodes[1] == 1:
        return "127.0.0.1"
    if options.endpoint is not None and is_loopback(options.endpoint[0]):
        return "::1" if ":" in options.endpoint[0] else "127.0.0.1"
    peers = [options.endpoint[0]] if options.endpoint else []
    if view.generation is not None and view.state.status == "open":
        peers += [member.address[0] for member in view.generation.members[:1]]
    routes = (source_towards(peer) for peer in peers if not is_loopback(peer))
    return next(filter(None, routes), None) or default_address()
