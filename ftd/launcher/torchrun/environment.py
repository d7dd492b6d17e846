"""What a trainer finds in its environment: torchrun's variables, and how to reach ftd."""

import os

import msgspec

from ftd.launcher.options import LaunchOptions, Placement
from ftd.launcher.torchrun.error_files import ERROR_FILE_VARIABLE
from ftd.network import interfaces, is_loopback
from ftd.protocol.nccl import in_place_variables
from ftd.protocol.records import Generation, Member
from ftd.protocol.signals import SIGNALS_VARIABLE
from ftd.protocol.trainer import CONTACT_VARIABLE, Contact

TIMER_FILE_VARIABLE = "TORCHELASTIC_TIMER_FILE"


def job_environment(me: Member, options: LaunchOptions) -> dict[str, str]:
    """The whole environment that all generations share. The fork server imports torch under it."""
    # torchrun's 1 aborts the communicator, and the work queued behind it then runs on garbage.
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
    if options.settings.in_place_nccl:
        defaults |= in_place_variables()
    if me.nproc > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    # Left alone, gloo listens on whatever the host's name resolves to, which peers may not reach.
    address = me.address[0]
    if interface := "lo" if is_loopback(address) else interfaces().get(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    return {
        **defaults,
        **os.environ,
        "FTD_NODE_NAME": me.name,
        "LOCAL_WORLD_SIZE": str(me.nproc),
        "ROLE_NAME": me.role,
        "TORCHELASTIC_RUN_ID": options.run_id,
        "TORCHELASTIC_MAX_RESTARTS": str(options.settings.max_restarts or 0),
        SIGNALS_VARIABLE: ",".join(options.signals),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def trainer_variables(placement: Placement) -> tuple[str, ...]:
    """The variables that may differ from one trainer to the next."""
    return (
        *("RANK", "ROLE_RANK", "LOCAL_RANK", "GROUP_RANK"),
        *("WORLD_SIZE", "ROLE_WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
        *("TORCHELASTIC_RESTART_COUNT", "FTD_GENERATION", CONTACT_VARIABLE),
        *(TIMER_FILE_VARIABLE, ERROR_FILE_VARIABLE),
        *["CUDA_VISIBLE_DEVICES"] * bool(placement.devices),
    )


def trainer_environment(
    generation: Generation, me: Member, contact: Contact, placement: Placement
) -> dict[str, str]:
    """The variables to add for one rank of one generation."""
    in_role = [member for member in generation.members if member.role == me.role]
    values = {
        "RANK": contact.rank,
        "ROLE_RANK": sum(m.nproc for m in in_role[: in_role.index(me)]) + contact.local_rank,
        "LOCAL_RANK": contact.local_rank,
        "GROUP_RANK": generation.members.index(me),
        "WORLD_SIZE": contact.world_size,
        "ROLE_WORLD_SIZE": sum(member.nproc for member in in_role),
        "GROUP_WORLD_SIZE": len(generation.members),
        "MASTER_ADDR": generation.members[0].address[0],
        "MASTER_PORT": generation.master_port,
        "TORCHELASTIC_RESTART_COUNT": generation.restart_counts.restarts,
        "FTD_GENERATION": generation.number,
        CONTACT_VARIABLE: msgspec.json.encode(contact).decode(),
    }
    if placement.devices:
        values |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": placement.devices[contact.local_rank]}
    return {name: str(value) for name, value in values.items()}
