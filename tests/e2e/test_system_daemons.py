import os

import pytest

from tests.e2e.cluster import FTD
from tests.e2e.network import free_port

pytestmark = pytest.mark.xdist_group("default_metrics_port")


def test_a_job_under_system_daemons_outlives_their_restarts(cluster):
    (cluster.folder / "key").write_text(os.urandom(32).hex())
    ports = {name: free_port() for name in "abc"}

    def start_daemon(name):
        config = cluster.folder / f"{name}.toml"
        config.write_text(
            f'node_name = "{name}"\nsocket = "{cluster.socket(name)}"\n'
            '[cluster]\nkey_file = "key"\n'
            f'bind = "127.0.0.1:{ports[name]}"\nseeds = ["127.0.0.1:{ports["a"]}"]\n'
        )
        daemon = cluster.spawn([*FTD, "daemon", "--config", config], f"daemon-{name}")
        cluster.wait(lambda: not cluster.ftd("status", via=name, check=False).returncode, name)
        return daemon

    daemons = {name: start_daemon(name) for name in "abc"}
    cluster.configure("--nnodes", "2:3")
    cluster.start(*"abc")
    generation = cluster.trains("abc")
    for name in "ab":
        daemons[name].kill()
        cluster.wait_for_output(name, "is away")
        assert cluster.trains("abc") == generation
        assert cluster.child(name, "daemon") is None
        daemons[name] = start_daemon(name)
    assert cluster.trains("abc") == generation

    cluster.ftd("drain", "a", via="c")
    cluster.kill("a")  # safe, as the drain has returned
    assert cluster.steps_lost(cluster.trains("bc", after=generation)) == 0
    cluster.finish()
