"""Signals as a scheduler sends them: to each process of a job, one after another."""

from contextlib import suppress

import psutil


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def signal_all_but_launchers(cluster, names, number):
    """Leaves first, which is the order that gives a launcher the least warning."""
    for name in names:
        send(reversed(cluster.tree(name)[1:]), number)


def signal_launchers(cluster, names, number):
    for name in names:
        cluster.launchers[name].send_signal(number)


def causes(cluster):
    """Kind and host of all that befell the job."""
    bodies = [*cluster.records("generation"), *cluster.records("ended")]
    found = [(cause["kind"], cause["host"]) for body in bodies for cause in body["causes"]]
    return [cause for cause in found if cause[0] not in ("opened", "formed")]
