"""Hosts with four stand-in GPUs each, of which the job sees the last two."""

from tests.cli.support import status_at
from tests.e2e.cluster import FTD
from tests.health.driver import Driver, build
from tests.health.support import health_table


def start_gpu_hosts(cluster, names):
    library, drivers = build(cluster.folder), {}
    for number, name in enumerate(names):
        (folder := cluster.folder / name).mkdir()
        driver = drivers[name] = Driver(library, folder / "driver")
        (folder / "ftd.toml").write_text(f'node_name = "{name}"\n{health_table(folder)}')
        visible = "2,3" if number % 2 else f"{driver.uuid(2)},{driver.uuid(3)}"
        cluster.env |= driver.env | {"CUDA_VISIBLE_DEVICES": visible}
        options = ["--config", folder / "ftd.toml", "--socket", cluster.socket(name)]
        cluster.spawn([*FTD, "daemon", *map(str, options)], f"{name}-daemon")
        cluster.wait(lambda name=name: status_at(cluster.socket(name)), "the daemon")
        cluster.start(name)
    return drivers
