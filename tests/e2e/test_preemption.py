"""Signals to a job with hooks, to whichever of its processes and at whatever moment."""

import signal
import sys
from pathlib import Path

from tests.e2e.cluster import TRAIN, is_running
from tests.e2e.signalling import causes, signal_all_but_launchers, signal_launchers

WARNING = ("--signals-to-handle", "SIGTERM,SIGINT,SIGUSR1")


def committed_steps(cluster):
    return [commit["snapshot"]["step"] for commit in cluster.records("committed")]


def steps_finished(cluster):
    return max(event["step"] for event in cluster.events("stepped")) + 1


def test_a_preempted_job_resumes_on_other_hosts_at_another_size(cluster):
    # Sharded state has no rescue, and no snapshot falls due: only the flush can save these steps.
    arguments = ["--parallel", "fsdp", "--workers", 1, "--snapshot-every", 10**6]
    cluster.configure("--nnodes", 2, "--max-restarts", 0, *WARNING, arguments=arguments)
    cluster.start("a", "b")
    generation = cluster.trains("ab")
    signal_all_but_launchers(cluster, "ab", signal.SIGUSR1)
    assert cluster.trains("ab", steps=2) == generation
    signal_launchers(cluster, "ab", signal.SIGUSR1)
    assert cluster.exit_codes() == {"a": 75, "b": 75}, cluster.logs()
    first_stop = steps_finished(cluster)
    assert committed_steps(cluster) == [first_stop]

    cluster.configure("--nproc-per-node", 3, "--max-restarts", 0, arguments=arguments)
    cluster.start("x")
    assert cluster.steps_lost(cluster.trains("x")) == 0
    cluster.signal("x", signal.SIGTERM)
    assert cluster.exit_codes() == {"x": 75}, cluster.logs()
    assert committed_steps(cluster) == [first_stop, steps_finished(cluster)]

    cluster.configure(arguments=arguments)
    cluster.start("y")
    assert cluster.steps_lost(cluster.trains("y")) == 0
    cluster.finish()
    assert {kind for kind, _ in causes(cluster)} == {"signalled"}
    assert "Traceback" not in cluster.logs()


SLOW_START = """
import pathlib, sys, time
from trainer_hooks import supervise
print("building the model")
time.sleep(600)
"""


def handles(process, number):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("SigCgt:")[2].split()[0], 16) >> (number - 1) & 1


def test_a_signal_at_any_stage_of_start_up_exits_75(cluster):
    cluster.configure("--max-restarts", 0, *WARNING, source=SLOW_START)
    stages = {
        "importing": lambda name: handles(cluster.launchers[name], signal.SIGUSR1),
        "spawning": lambda name: cluster.launchers[name].children(),
        "building": lambda name: "building the model" in cluster.output(name),
    }
    for name, has_begun in stages.items():
        cluster.start(name)
        cluster.wait(lambda: has_begun(name), name)  # noqa: B023 (called at once)
        everything = cluster.tree(name)
        signal_all_but_launchers(cluster, [name], signal.SIGUSR1)
        signal_launchers(cluster, [name], signal.SIGUSR1)
        assert cluster.exit_codes() == {name: 75}, cluster.logs()
        assert not any(map(is_running, everything))
    assert "crashed" not in dict(causes(cluster))
    assert "Traceback" not in cluster.logs()


OWN_LOADER = """
if 'batches' not in globals():
    import itertools, multiprocessing
    endless = torch.utils.data.DataLoader(range(1), sampler=itertools.repeat(0), num_workers=1)
    batches = iter(endless)
    child = multiprocessing.Process(target=time.sleep, args=(600,))
    child.start()
    child.terminate()
    child.join()
next(batches)
if (args.folder / 'stall').exists():
    log('stalled')
    time.sleep(600)
"""


def test_a_lone_trainers_signal_restarts_it_and_a_step_that_never_ends_is_given_up(cluster):
    cluster.configure("--shutdown-timeout", 1, arguments=["--inject", OWN_LOADER])
    cluster.start("a")
    generation = cluster.trains("a")
    signal_all_but_launchers(cluster, "a", signal.SIGTERM)
    generation = cluster.trains("a", after=generation)
    assert "got SIGTERM, though its launcher did not" in cluster.output("a")

    (cluster.folder / "stall").touch()
    cluster.wait(lambda: cluster.events("stalled"), "the stall")
    signal_launchers(cluster, "a", signal.SIGTERM)
    assert cluster.exit_codes() == {"a": 75}, cluster.logs()
    assert committed_steps(cluster) == [steps_finished(cluster)]


def test_a_second_ctrl_c_stops_at_once(cluster):
    cluster.configure(arguments=["--inject", "log('stalled'); time.sleep(600)"])
    cluster.start("a")
    cluster.wait(lambda: cluster.events("stalled"), "the stall")
    everything = cluster.tree("a")
    signal_launchers(cluster, "a", signal.SIGINT)
    cluster.wait_for_output("a", "Ctrl-C stops at once")
    signal_launchers(cluster, "a", signal.SIGINT)
    assert cluster.exit_codes() == {"a": 130}, cluster.logs()
    assert not any(map(is_running, everything))


def test_a_trainer_outlives_the_shell_that_began_it(cluster):
    wrapper = f'#!/bin/sh\n"{sys.executable}" "{TRAIN}" "$@"\necho done\n'
    arguments = ["--no-rescue", "--snapshot-every", 10**6]
    cluster.configure("--no-python", arguments=arguments, source=wrapper)
    cluster.script.chmod(0o755)
    cluster.start("a")
    cluster.trains("a")
    cluster.signal("a", signal.SIGTERM)
    assert cluster.exit_codes() == {"a": 75}, cluster.logs()
    assert committed_steps(cluster) == [steps_finished(cluster)]
