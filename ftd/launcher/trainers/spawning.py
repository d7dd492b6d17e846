"""Starts a generation's trainers, from the fork server or from processes that are waiting."""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress

import trio

from ftd.launcher.context import LauncherContext
from ftd.launcher.torchrun.environment import TIMER_FILE_VARIABLE, trainer_environment
from ftd.launcher.torchrun.error_files import ERROR_FILE_VARIABLE
from ftd.protocol.channel import Channel
from ftd.protocol.forkserver import Spawn, TrainerSpec
from ftd.protocol.framing import Disconnected
from ftd.protocol.records import Generation
from ftd.protocol.trainer import Contact, Resume


async def start_trainers(
    context: LauncherContext,
    generation: Generation,
    tcp_store_socket: socket.socket | None,
    stands_by: bool = False,
) -> None:
    """With `tcp_store_socket`, the fork server also starts c10d's TCPStore on it."""
    me, placement = context.me, context.options.placement
    os.makedirs(context.scratch, 0o700, exist_ok=True)  # a cleaner of /tmp may have been by
    environments = _environments(context, generation, stands_by)
    paths = await trio.to_thread.run_sync(
        context.logs.begin, generation.number, environments, abandon_on_cancel=True
    )
    timer_file = ""
    if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
        timer_file = os.environ.get(TIMER_FILE_VARIABLE, f"{context.scratch}/timers")
    common = {TIMER_FILE_VARIABLE: timer_file} if timer_file else {}
    common[ERROR_FILE_VARIABLE] = ""  # never the launcher's own
    trainers = tuple(
        TrainerSpec(
            command=context.options.script.command(local_rank),
            environment=environment | common | paths.environments.get(local_rank, {}),
            stdout=paths.stdouts.get(local_rank, ""),
            stderr=paths.stderrs.get(local_rank, ""),
            cpus=placement.cpus[local_rank] if placement.cpus else (),
        )
        for local_rank, environment in enumerate(environments)
    )
    address = (me.address[0], generation.master_port) if tcp_store_socket else None
    listener = tcp_store_socket.fileno() if tcp_store_socket else None
    await context.fork_server.spawn(Spawn(trainers, address, timer_file), listener)
    if tcp_store_socket:
        tcp_store_socket.close()


async def resume_trainers(
    context: LauncherContext,
    generation: Generation,
    tcp_store_socket: socket.socket | None,
    channels: Mapping[int, Channel],
) -> None:
    """Takes trainers that are parked or stand by into the generation. Rank 0 serves the store."""
    in_place, me = generation.in_place, context.me
    assert in_place is not None
    context.logs.relabel(generation.ranks()[me.nonce].start)
    loads, admits = in_place.is_loaded_by(me), bool(in_place.joiners)
    for local_rank, environment in enumerate(_environments(context, generation)):
        listener = tcp_store_socket.fileno() if tcp_store_socket and local_rank == 0 else None
        with suppress(Disconnected):  # its exit is reported
            await channels[local_rank].send(
                Resume(environment, in_place.step, loads, admits, listener is not None), listener
            )
    if tcp_store_socket:
        tcp_store_socket.close()


def _environments(
    context: LauncherContext, generation: Generation, stands_by: bool = False
) -> list[dict[str, str]]:
    settings = context.options.settings
    contacts = [
        Contact(
            daemon_socket=context.options.socket,
            launcher_socket=context.trainer_socket,
            launcher=context.me.nonce,
            generation=generation.number,
            rank=rank,
            world_size=generation.world_size,
            local_rank=local_rank,
            local_world_size=context.me.nproc,
            stop_at=generation.stop_at,
            fresh=settings.fresh,
            launch=context.view.value.state.launch.arguments,
            started_at=time.time(),
            first_world_size=context.view.value.state.first_world_size,
            restores=generation.restore is not None or stands_by,
            job=context.view.value.state.job,
            in_place=settings.in_place,
            in_place_nccl=settings.in_place_nccl,
            stands_by=stands_by,
        )
        for local_rank, rank in enumerate(generation.ranks()[context.me.nonce])
    ]
    placement = context.options.placement
    return [trainer_environment(generation, context.me, contact, placement) for contact in contacts]
