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
