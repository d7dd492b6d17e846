"""Starts a generation's trainers: builds their environments and logs, and asks the fork server."""

import os
import socket
import time

import trio

from ftd.launcher.context import LauncherContext
from ftd.launcher.torchrun.environment import TIMER_FILE_VARIABLE, trainer_environment
from ftd.launcher.torchrun.error_files import ERROR_FILE_VARIABLE
from ftd.protocol.forkserver import Spawn, TrainerSpec
from ftd.protocol.records import Generation
from ftd.protocol.trainer import Contact


async def start_trainers(
    context: LauncherContext, generation: Generation, tcp_store_socket: socket.socket | None
) -> None:
    """With `tcp_store_socket`, the fork server also starts c10d's TCPStore on it."""
    me, placement = context.me, context.options.placement
    os.makedirs(context.scratch, 0o700, exist_ok=True)  # a cleaner of /tmp may have been by
    contacts = _contacts(context, generation)
    environments = [trainer_environment(generation, me, contact, placement) for contact in contacts]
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


def _contacts(context: LauncherContext, generation: Generation) -> list[Contact]:
    return [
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
            fresh=context.options.settings.fresh,
            launch=context.view.value.state.launch.arguments,
            started_at=time.time(),
            first_world_size=context.view.value.state.first_world_size,
            restores=generation.restore is not None,
            job=context.view.value.state.job,
        )
        for local_rank, rank in enumerate(generation.ranks()[context.me.nonce])
    ]
