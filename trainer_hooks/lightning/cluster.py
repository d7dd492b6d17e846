"""The job's size and ranks, in place of those that the script gives to Lightning."""

import os
from collections.abc import Iterable
from typing import Any

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from trainer_hooks.links.contact import find_contact


class JobEnvironment(TorchElasticEnvironment):
    """Ranks as ftd or torchrun has set them. Hosts may differ in their number of trainers."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Accepts any size."""


def at_job_size(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns `Trainer`'s arguments, changed to fit the launcher's processes if there are any."""
    if not JobEnvironment.detect() or "WORLD_SIZE" not in os.environ:
        return arguments
    world, local = int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    strategy, contact = arguments.get("strategy", "auto"), find_contact()
    # A job that has shrunk to one rank keeps its process group, which the script may use.
    if strategy == "auto" and max(world, contact.first_world_size if contact else 1) > 1:
        strategy = "ddp"
    if getattr(strategy, "cluster_environment", None) is not None:
        strategy.cluster_environment = None
    given = arguments.get("plugins") or []
    plugins = given if isinstance(given, Iterable) else [given]
    plugins = [plugin for plugin in plugins if not isinstance(plugin, ClusterEnvironment)]
    return arguments | {
        "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", max(1, world // local))),
        "devices": _devices(arguments.get("devices"), local),
        "strategy": strategy,
        "plugins": [
            *plugins,
            JobEnvironment(),
        ],
    }


def _devices(given: Any, count: int) -> int | list[int]:
    """Returns `count` devices: the first of those that the script names, if it names enough."""
    if isinstance(given, str) and "," in given:
        given = [int(index) for index in given.split(",") if index.strip()]
    return list(given[:count]) if isinstance(given, list | tuple) and len(given) >= count else count
