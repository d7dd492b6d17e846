"""What each host's long-lived processes hold, and whether that is more than they should."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.chaos.hosts import STORE_PORT

# Three slots for the host's rank, and three for another's replicas. A trainer maps its own.
BUFFERS = {"launcher": 6, "trainer": 3}
STORE_CONNECTIONS = 24  # the client's pool
# For transfers and probes under way, and for a larger job than at first.
SPARE = {"descriptors": 8, "processes": 0, "threads": 4, "MiB": 24}
SERVING = 12  # descriptors of a trainer that has come to serve c10d's TCPStore


def holdings(process):
    """A buffer counts once, whether it is open, mapped or both."""
    proc = Path("/proc", str(process.pid))
    maps = (proc / "maps").read_text().splitlines()
    buffers = {int(line.split()[4]) for line in maps if "/memfd:" in line}
    tcp = [line.split() for line in (proc / "net/tcp").read_text().splitlines()]
    to_store = {f"socket:[{row[9]}]" for row in tcp if row[2].endswith(f":{STORE_PORT:04X}")}
    held = Counter({"descriptors": 0, "store connections": 0})
    for descriptor in (proc / "fd").iterdir():
        with suppress(FileNotFoundError):
            target = os.readlink(descriptor)
            if target.startswith("/memfd:") and not target.startswith("/memfd:ftd-stage"):
                inode = descriptor.stat().st_ino
                buffers.add(inode)
                held[inode] += 1
            else:
                held["store connections" if target in to_store else "descriptors"] += 1
    # A buffer has a descriptor of its own, and one that belongs to its mapping.
    held["descriptors"] += sum(max(held.pop(inode, 0) - 2, 0) for inode in buffers)
    return {**held, "buffers": len(buffers)}


def trainer_holdings(process):
    """Memory is the process's own: not files, and not the buffers that it shares."""
    lines = Path("/proc", str(process.pid), "status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    kib = sum(int(status.get(key, "0").split()[0]) for key in ("RssAnon", "VmSwap"))
    return {**holdings(process), "threads": int(status["Threads"]), "MiB": kib // 1024}


def census(hosts, trainers=False):
    """Counts by (host, whose, what)."""
    counts = {}
    for name, launcher in hosts.launchers.items():
        # The tree has the zombies, and the namespace the orphans.
        counts[name, "host", "processes"] = len({p.pid for p in _all_of(hosts, name)})
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            daemon, parent = hosts.child(name, "daemon"), hosts.child(name, "forkserver")
            for role, process in (
                ("launcher", launcher),
                ("daemon", daemon),
                ("fork server", parent),
            ):
                for what, count in holdings(process).items() if process else ():
                    counts[name, role, what] = count
            if trainers and (pid := hosts.journal.read().trainers.get(name)):
                for what, count in trainer_holdings(psutil.Process(pid)).items():
                    counts[name, "trainer", what] = count
    return counts


def _all_of(hosts, name):
    return [*hosts.tree(name), *hosts.network.processes(name)]


def largest(counts):
    most = Counter()
    for (_, whose, what), count in counts.items():
        most[whose, what] = max(most[whose, what], count)
    return most


def excess(counts, at_first):
    """`at_first` is the `largest` of a census before any fault, so it covers a coordinator."""

    def limit(whose, what):
        if what == "buffers":
            return BUFFERS.get(whose, 0)
        if what == "store connections":
            return STORE_CONNECTIONS
        may_serve = (whose, what) == ("trainer", "descriptors")
        return at_first[whose, what] + SPARE[what] + SERVING * may_serve

    return [
        f"{name}: the {whose} has {count} {what}, and should have at most {limit(whose, what)}"
        for (name, whose, what), count in counts.items()
        if count > limit(whose, what)
    ]
