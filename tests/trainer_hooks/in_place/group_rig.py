"""Runs scenarios on ranks that are forked from one process, which has imported torch."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ftd.protocol.trainer import Contact
from trainer_hooks.in_place import world as worlds

LIMIT_S = 100
TIMEOUT = timedelta(seconds=LIMIT_S)


def contact(rank, size, **fields):
    return Contact("", "", "", 0, rank, size, 0, 1, in_place=True, **fields)


def until(condition, what="a condition", patience=1):
    deadline = time.monotonic() + patience * LIMIT_S / 4
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.002 * patience)


class Rig:
    """What the processes of one scenario share. `me` is a process's number, and its first rank."""

    def __init__(self, folder, count, generations):
        self.folder, self.count, self.me = folder, count, None
        self.listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(generations)]
        self.addresses = [listener.getsockname() for listener in self.listeners]
        self.pids = multiprocessing.RawArray("i", count)
        self.flags = multiprocessing.RawArray("i", 1024)
        self._meetings = multiprocessing.RawArray("i", count)

    def start(self, size=None, rank=None, backend="gloo", timeout=TIMEOUT, device=None, **fields):
        size, rank = size or self.count, self.me if rank is None else rank
        self.world = worlds.install(contact(rank, size, **fields))
        alone = fields.get("stands_by")
        store = dist.HashStore() if alone else dist.FileStore(str(self.folder / "store"))
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device
        )
        return self.world

    def connect(self, generation, order):
        """Connects the processes of `order` as ranks 0, 1 and so on."""
        rank = list(order).index(self.me)
        listener = self.listeners[generation].detach() if rank == 0 else None
        self.listeners[generation].close()
        self.world.connect(rank, len(order), self.addresses[generation], listener)

    def meet(self, *who):
        """A barrier that needs no group. The others pass without waiting."""
        self._meetings[self.me] += 1
        if self.me in (who := who or range(self.count)):
            until(lambda: all(self._meetings[n] >= self._meetings[self.me] for n in who), "peers")

    def is_frozen(self, number):
        return Path(f"/proc/{self.pids[number]}/stat").read_text().rpartition(") ")[2][0] == "T"


def scenario(count, generations=0, killed=(), exits=False):
    """With `exits`, the ranks go through the interpreter's own exit, which is slow."""

    def mark(function):
        function.shape = count, generations, killed, exits
        return function

    return mark


def run(function, folder):
    """Returns what went wrong, or ""."""
    count, generations, killed, exits = function.shape
    folder.mkdir()
    rig = Rig(folder, count, generations)
    for me in range(count):
        if not (pid := os.fork()):
            rig.me = me
            log = os.open(folder / f"{me}.log", os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1), os.dup2(log, 2)
            faulthandler.enable()
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm(LIMIT_S)
            try:
                function(rig)
            except BaseException:
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(1)
            sys.stdout.flush()
            sys.exit(0) if exits else os._exit(0)
        rig.pids[me] = pid
    for listener in rig.listeners:
        listener.close()
    left, problem = dict(zip(rig.pids, range(count), strict=True)), ""
    while left:
        pid, status = os.wait()
        me, code = left.pop(pid), os.waitstatus_to_exitcode(status)
        if code != (-signal.SIGKILL if me in killed else 0) and not problem:
            problem = f"process {me} ended with {code}:\n{(folder / f'{me}.log').read_text()}"
            for other in left:
                os.kill(other, signal.SIGKILL)
    return problem


def main(scenarios):
    """Runs the named scenarios, and writes what went wrong in each to a file of its name."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    folder = Path(sys.argv[1])
    gc.freeze()  # which makes each rank quick to exit
    for name in sys.argv[2:]:
        began = time.monotonic()
        problem = run(scenarios[name], folder / name)
        (folder / f"{name}.txt").write_text(problem)
        print(f"{name}: {time.monotonic() - began:.1f} s {problem}", flush=True)
