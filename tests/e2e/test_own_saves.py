"""A planned change that finds a script without hooks in its own save."""

from tests.e2e.cluster import FTD

SAVES_IN_PLACE = """
import pathlib, sys, time

folder = pathlib.Path(sys.argv[1])
parts = [folder / name for name in ("model.pt", "optimizer.pt")]
print("finds", [part.stat().st_size for part in parts if part.exists()])
metrics = open(folder / "metrics", "w", buffering=1)
if not parts[0].exists():
    for part in parts:
        with open(part, "wb", buffering=0) as file:
            file.write(bytes(100))
            print("saving")
            while not (folder / "go").exists():
                time.sleep(0.01)
            time.sleep(0.3)
            file.write(bytes(100))
        time.sleep(0.3)
while True:
    print("loss 1.0", file=metrics)
    time.sleep(0.01)
"""


def test_a_drain_waits_for_every_file_of_a_save_but_not_for_a_log(cluster):
    cluster.configure("--max-restarts", 0, "--shutdown-timeout", 600, source=SAVES_IN_PLACE)
    cluster.start("a")
    cluster.wait_for_output("a", "saving")
    drain = cluster.spawn([*FTD, "drain", "a", "--socket", cluster.socket("a")], "drain")
    cluster.wait_for_output("a", f"once they have written {cluster.folder}/model.pt")
    (cluster.folder / "go").touch()
    assert drain.wait(20) == 0, cluster.logs()
    cluster.ftd("undrain", "a", via="a")
    cluster.wait_for_output("a", "finds [200, 200]")
    assert cluster.output("a").count("once they have written") == 1


SAVES_TOGETHER = """
import pathlib, sys, time
import torch.distributed as dist

folder = pathlib.Path(sys.argv[1])
dist.init_process_group("gloo")
if dist.get_rank() == 0 and not (folder / "shard.pt").exists():
    with open(folder / "shard.pt", "wb", buffering=0) as file:
        print("saving")
        while not (folder / "go").exists():
            time.sleep(0.01)
        time.sleep(3)
dist.barrier()
if dist.get_world_size() == 2:
    (folder / "metadata").touch()
print("training on", dist.get_world_size())
time.sleep(600)
"""


def test_a_host_that_has_written_its_part_of_a_save_waits_for_the_others(cluster):
    cluster.configure("--nnodes", "1:2", "--shutdown-timeout", 600, source=SAVES_TOGETHER)
    cluster.start("a")
    cluster.wait(lambda: cluster.records("generation"), "the job")
    cluster.start("b")
    cluster.wait_for_output("a", "saving")
    cluster.spawn([*FTD, "drain", "b", "--socket", cluster.socket("b")], "drain")
    cluster.wait_for_output("a", "once they have written")
    (cluster.folder / "go").touch()
    cluster.wait_for_output("a", "training on 1")
    assert (cluster.folder / "metadata").exists()
