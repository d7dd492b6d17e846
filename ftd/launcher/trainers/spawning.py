"""What the warm parent is told to start for a generation."""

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
    host: LauncherContext, generation: Generation, store_socket: socket.socket | None
) -> None:
    os.makedirs(host.scratch, 0o700, exist_ok=True)  # a cleaner of /tmp may have been by
    environments = [
        trainer_environment(generation, host.me, contact, host.placement)
        for contact in _contacts(host, generation)
    ]
    places = await trio.to_thread.run_sync(
        host.logs.begin, generation.number, environments, abandon_on_cancel=True
    )
    timer_file = ""
    if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
        timer_file = os.environ.get(TIMER_FILE_VARIABLE, f"{host.scratch}/timers")
    trainers = tuple(
        TrainerSpec(
            command=host.script.command(local_rank),
            environment={
                **environment,
                **({TIMER_FILE_VARIABLE: timer_file} if timer_file else {}),
                ERROR_FILE_VARIABLE: "",  # never the launcher's own
                **places.environments.get(local_rank, {}),
            },
            stdout=places.stdouts.get(local_rank, ""),
            stderr=places.stderrs.get(local_rank, ""),
            cpus=host.placement.cpus[local_rank] if host.placement.cpus else (),
        )
        for local_rank, environment in enumerate(environments)
    )
    address = (host.me.address[0], generation.master_port) if store_socket else None
    order = Spawn(trainers, address, timer_file)
    await host.processes.spawn(order, store_socket.fileno() if store_socket else None)
    if store_socket:
        store_socket.close()


def _contacts(host: LauncherContext, generation: Generation) -> list[Contact]:
    return [
        Contact(
            host.daemon_socket,
            host.trainer_socket,
            host.me.nonce,
            generation.number,
            rank,
            generation.world_size,
            local_rank,
            host.me.nproc,
            generation.stop_at,
            host.settings.fresh,
            host.view.value.state.launch.arguments,
            time.time(),
        )
        for local_rank, rank in enumerate(generation.ranks()[host.me.nonce])
    ]
