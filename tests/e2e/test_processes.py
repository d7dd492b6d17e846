"""What a trainer looks like from inside, and that nothing outlives it."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.e2e.cluster import is_running

PROBE = """
import atexit, json, multiprocessing, os, random, signal, sys, threading
import numpy, torch
import neighbour

def child():
    pass

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    seen = dict(
        argv=sys.argv, path=sys.path[0], file=__file__, spawned=process.exitcode,
        is_main=sys.modules["__main__"].__dict__ is globals(),
        handlers=[str(signal.getsignal(s)) for s in (signal.SIGTERM, signal.SIGCHLD)],
        thread=threading.main_thread().native_id == os.getpid(),
        draws=[torch.rand(1).item(), numpy.random.rand(), random.random()],
        env=dict(os.environ),
    )
    unclosed = open(f"{sys.argv[1]}/seen-{os.environ.get('RANK')}.json", "w")
    atexit.register(json.dump, seen, unclosed)
"""


@pytest.mark.parametrize("start", [[], ["--no-warm"]])
def test_a_trainer_looks_like_a_fresh_interpreter_under_torchrun(cluster, start):
    arguments = ["--nnodes", "9", "-h"]  # the script's, not ftd's
    cluster.configure("--nproc_per_node", 2, *start, arguments=arguments, source=PROBE)
    (cluster.folder / "neighbour.py").touch()
    cluster.start("a")
    assert cluster.exit_codes() == {"a": 0}, cluster.logs()
    command = [sys.executable, "-u", cluster.script, cluster.folder, *arguments]
    subprocess.run(command, check=True, timeout=120)
    plain, *ranks = (
        json.loads((cluster.folder / f"seen-{rank}.json").read_text()) for rank in (None, 0, 1)
    )

    assert len({draw for seen in (plain, *ranks) for draw in seen.pop("draws")}) == 9
    del plain["env"]
    for rank, seen in enumerate(ranks):
        env = seen.pop("env")
        assert seen == plain
        assert {env[name] for name in ("RANK", "LOCAL_RANK", "ROLE_RANK")} == {str(rank)}
        assert {env[f"{kind}WORLD_SIZE"] for kind in ("", "LOCAL_", "ROLE_")} == {"2"}
        assert (env["GROUP_RANK"], env["GROUP_WORLD_SIZE"]) == ("0", "1")
        assert (env["TORCHELASTIC_RUN_ID"], env["TORCHELASTIC_RESTART_COUNT"]) == ("job", "0")


UNCLOSED = """
import sys, torch

class Guard:
    def __del__(self):
        print("finalized with", sys and sys.__name__)

guard, file = Guard(), open(f"{sys.argv[1]}/loss", "w")
file.write("0.5")
"""


def test_what_a_script_leaves_in_its_globals_is_finalized_at_the_exit(cluster):
    cluster.configure(source=UNCLOSED)
    cluster.start("a")
    assert cluster.exit_codes() == {"a": 0}, cluster.logs()
    assert (cluster.folder / "loss").read_text() == "0.5"
    # torch imports dill if it is installed, which keeps `__main__` until its names are cleared.
    assert cluster.spawn([sys.executable, cluster.script, cluster.folder], "plain").wait(120) == 0
    assert "finalized with" in cluster.output("plain")
    assert cluster.output("plain").splitlines()[-1] in cluster.output("a")


@pytest.mark.parametrize("crash", ["sys.exit(7)", "1 / 0"])
def test_a_script_that_crashes_keeps_what_it_wrote_to_an_open_file(cluster, crash):
    cluster.configure(source=UNCLOSED + crash)
    cluster.start("a", options=["--max-restarts", "0"])
    assert cluster.exit_codes() == {"a": 1}, cluster.logs()
    assert "Exception ignored" not in cluster.output("a")
    assert (cluster.folder / "loss").read_text() == "0.5"


def test_a_script_that_sets_threads_before_importing_torch_starts_cold(cluster):
    source = (
        "import os\nos.environ['OMP_NUM_THREADS'] = '2'\nimport torch\n"
        "print('threads', torch.get_num_threads())\n"
    )
    cluster.configure(source=source)
    cluster.start("a")
    assert cluster.exit_codes() == {"a": 0}
    assert "line 2 sets OMP_NUM_THREADS" in cluster.output("a")
    assert "threads 2" in cluster.output("a")


# A daemonised grandchild that ignores SIGTERM.
STRAY = """
if 'stray' not in globals():
    import subprocess
    command = "trap '' TERM; setsid sleep 600 >/dev/null 2>&1 & echo $!"
    stray = int(subprocess.check_output(command, shell=True))
    log('stray', pid=stray)
"""


def test_no_descendant_outlives_its_generation_or_its_launcher(cluster):
    cluster.configure(arguments=["--inject", STRAY, "--workers", 1])
    cluster.start("a")
    generation = cluster.trains("a")

    for victim in (lambda: cluster.trainer("a"), lambda: cluster.child("a", "forkserver")):
        stray = psutil.Process(cluster.events("stray")[-1]["pid"])
        descendants = [stray, *cluster.trainer("a").children(recursive=True)]
        victim().kill()
        generation = cluster.trains("a", after=generation)
        assert not any(map(is_running, descendants))

    everything = cluster.tree("a")
    assert cluster.events("stray")[-1]["pid"] in [process.pid for process in everything]
    cluster.launchers["a"].kill()
    cluster.wait(lambda: not any(map(is_running, everything)), "all to end")


def test_a_trainer_that_notices_its_launchers_death_says_so_in_one_line(cluster):
    cluster.configure(arguments=["--snapshot-every", 1])
    cluster.start("a")
    cluster.trains("a")
    trainer, parent = cluster.trainer("a"), cluster.child("a", "forkserver")
    parent.suspend()  # or it would kill the trainer first
    try:
        cluster.launchers["a"].kill()
        cluster.wait(lambda: not is_running(trainer), "the trainer to end")
    finally:
        parent.resume()
    assert "Traceback" not in cluster.output("a")
    assert "ftd: rank 0 ends, as its launcher has gone (" in cluster.output("a")


LOOPS = """
import sys, torch
from trainer_hooks import PerRank, supervise

class Count:
    value = 0
    def state_dict(self): return {"value": self.value}
    def load_state_dict(self, state): self.value = state["value"]

model, count = torch.nn.Linear(2, 1), Count()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
metrics = open(f"{sys.argv[1]}/metrics", "a")
try:
    with supervise({"model": model, "optimizer": optimizer, "count": PerRank(count)}) as run:
        for total in (3, 10**9):
            for step in run.steps(total):
                assert count.value == step
                metrics.write(f"{step}\\n")
                model(torch.ones(2)).sum().backward()
                optimizer.step()
                count.value += 1
                if step == 5:
                    print("past the first loop")
                if len(sys.argv) > 2 and step > 5:
                    break
finally:
    print("user code ran after step", run.step)
"""


def test_a_flush_keeps_written_files_and_a_break_counts_a_finished_step(cluster):
    cluster.configure(source=LOOPS)
    cluster.start("a")
    cluster.wait_for_output("a", "past the first loop")
    cluster.launchers["a"].send_signal(signal.SIGINT)
    assert cluster.exit_codes() == {"a": 75}
    assert "user code ran" not in cluster.output("a")
    flushed = cluster.records("committed")[-1]["snapshot"]["step"]

    cluster.configure(arguments=["break"])
    cluster.start("a")
    assert cluster.exit_codes() == {"a": 0}
    assert cluster.records("committed")[-1]["snapshot"]["step"] == flushed + 1
    assert (cluster.folder / "metrics").read_text().split() == [*map(str, range(flushed + 1))]


def test_a_daemon_whose_socket_is_cleaned_away_is_replaced(cluster):
    cluster.configure(arguments=["--persist-every", 10])
    cluster.start("a")
    generation = cluster.trains("a")
    os.unlink(cluster.socket("a"))
    cluster.trainer("a").kill()
    generation = cluster.trains("a", after=generation)
    cluster.wait(
        lambda: any(
            c["snapshot"]["generation"] == generation for c in cluster.records("committed")
        ),
        "the new trainer's progress to be heard",
    )
    cluster.finish()
