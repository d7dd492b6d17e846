"""Runs scripts' set-ups, first on members and then on a standby, in processes forked from one."""

import gc
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import traceback
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from ftd.protocol.trainer import Contact
from trainer_hooks.in_place import world as worlds
from trainer_hooks.in_place.set_up.set_up import CannotJoin, SetUp
from trainer_hooks.in_place.wrappers.wrappers import Wrappers
from trainer_hooks.state.entries.inventory import Inventory

_FORK = multiprocessing.get_context("fork")


@cache
def all_outcomes():
    """Runs every scenario in one parent, as its imports take longer than they do."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "tests.trainer_hooks.in_place.set_ups",
            out := Path(folder, "outcomes"),
        ]
        subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, check=True)
        return json.loads(out.read_text())


class Trainer:
    """One process. A script is a generator: it yields its state, and then what it has seen."""

    def __init__(self, rank, size, store, recorded):
        self.rank, self.size, self.stands_by = rank, size, recorded is not None
        contact = Contact("", "", "", 1, rank, size, 0, 1, in_place=True, stands_by=self.stands_by)
        self.world = worlds.install(contact)
        self.set_up = SetUp(self.world, recorded)
        torch.manual_seed(rank + 100 * self.stands_by)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

    def join(self):
        """Takes a standby into a world of its own, with the calls of a real join."""
        wrappers = Wrappers(self.inventory)
        assert wrappers.survey().obstacle == ""
        listener = socket.create_server(("127.0.0.1", 0))
        self.world.connect(0, 1, listener.getsockname(), listener.detach())
        wrappers.follow(renew=True)

    def run(self, script):
        steps = script(self)
        self.inventory = Inventory(next(steps))
        self.set_up.ends(self.inventory)
        seen = next(steps, None)
        self.set_up.first_step_ends()
        return {"seen": seen, "no_joins": self.set_up.no_joins, "caveat": self.set_up.caveat}


def _child(pipe, script, rank, size, path, recorded):
    try:
        trainer = Trainer(rank, size, dist.FileStore(path, size), recorded)
        pipe.send((trainer.run(script), trainer.set_up.encode()))
    except CannotJoin as error:
        pipe.send(({"refusal": str(error)}, b""))
    except BaseException:
        pipe.send(({"error": traceback.format_exc()}, b""))
    pipe.recv()  # Peers may still be reading from its sockets.


def _run(script, ranks, size, recorded):
    path = f"{sys.argv[1]}-{os.urandom(8).hex()}"
    children = []
    gc.freeze()  # as in the warm parent
    for rank in ranks:
        ours, theirs = _FORK.Pipe()
        child = _FORK.Process(target=_child, args=(theirs, script, rank, size, path, recorded))
        child.start()
        theirs.close()
        children.append((child, ours))
    try:
        return [p.recv() if p.poll(200) else ({"error": "stuck"}, b"") for _, p in children]
    finally:
        for child, _ in children:
            child.kill()
            child.join()


def member_and_standby(script, size=2, recorder=0, standby_size=None):
    member, recorded = _run(script, range(size), size, None)[recorder]
    size = standby_size or size
    [(standby, passed_on)] = _run(script, [size - 1], size, recorded)
    sizes = {"bytes": len(recorded), "is_passed_on": passed_on == recorded}
    return {"member": member, "standby": standby, **sizes}


def member_alone(script):
    return {"member": _run(script, [0], 1, None)[0][0]}


if __name__ == "__main__":
    from tests.trainer_hooks.in_place import recording_scenarios, warm_up_scenarios

    outcomes = warm_up_scenarios.outcomes() | recording_scenarios.outcomes()
    Path(sys.argv[1]).write_text(json.dumps(outcomes))
