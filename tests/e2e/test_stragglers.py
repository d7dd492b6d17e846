import json
import statistics
import sys
from itertools import pairwise

import pytest

pytestmark = pytest.mark.alone

HOSTS = ["a", "b", "c", "d"]
# With the 30 ms that the script sleeps, a step takes about 50 ms.
SLOWNESS = """
if "delay" not in globals():
    def delay(part):
        order = args.folder / "slow.json"
        slow = json.loads(order.read_text()) if order.exists() else {}
        time.sleep(slow.get(host, {}).get(part, 0) / calls)

    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda context, x: delay("forward") or x.clone())
        backward = staticmethod(lambda context, gradient: delay("backward") or gradient)

    layer = list(model.modules())[-2]
    layer.register_forward_hook(lambda module, inputs, output: Slow.apply(output))
    take = loader._prefetcher.take
    loader._prefetcher.take = lambda address: delay("input") or take(address)
calls = len(loader.micro_batches())
time.sleep(0.015)
"""


def slow_down(cluster, **hosts):
    draft = cluster.folder / "draft"
    draft.write_text(json.dumps(hosts))
    draft.rename(cluster.folder / "slow.json")


def job(cluster, via="a"):
    return json.loads(cluster.ftd("status", "--json", via=via).stdout)["jobs"][0]


def history(cluster):
    return json.loads(cluster.ftd("history", cluster.job, "--json").stdout)


def step_time(cluster, generation):
    times = [e["time"] for e in cluster.events("stepped", generation=generation, rank=0)][-15:]
    return statistics.median(later - earlier for earlier, later in pairwise(times))


@pytest.mark.parametrize(("parallel", "part"), [("ddp", "backward"), ("fsdp", "forward")])
def test_a_host_five_times_slower_is_ejected_with_no_step_lost(cluster, parallel, part):
    cluster.configure("--nnodes", "2:4", arguments=["--parallel", parallel, "--inject", SLOWNESS])
    cluster.start(*HOSTS)
    first = cluster.trains(HOSTS, steps=30)
    slow_down(cluster, b={part: 0.3})
    second = cluster.trains(["a", "c", "d"], after=first, steps=20)

    [incident] = history(cluster)["incidents"]
    [cause] = incident["causes"]
    assert (cause["kind"], cause["host"]) == ("straggler", "b")
    assert f"mostly in {part}" in cause["detail"]
    assert cause["evidence"][1].startswith("rank 1, in ms: input")
    assert cluster.steps_lost(second) == 0
    assert step_time(cluster, second) < step_time(cluster, first) / 2
    cluster.finish()


def test_slowness_that_is_shared_or_mild_restarts_nothing(cluster):
    cluster.configure("--nnodes", "1:2", arguments=["--inject", SLOWNESS])
    cluster.start("a", "b")
    first = cluster.trains(["a", "b"], steps=20)

    slow_down(cluster, a={"backward": 0.2}, b={"backward": 0.2})
    busy = [cluster.spawn([sys.executable, "-c", "while True: pass"], "busy") for _ in range(2)]
    assert cluster.trains(["a", "b"], steps=45) == first
    assert job(cluster)["alerts"] == []
    for process in busy:
        process.kill()

    slow_down(cluster, b={"input": 0.04})
    cluster.wait_for_output("a", "host b (rank 1) is slow")
    status = job(cluster, via="b")
    assert (status["slowest_host"], status["slowest_rank"]) == ("b", 1)
    assert "mostly in input" in status["alerts"][0]["detail"]
    assert 0 < status["goodput"] <= 1
    [notice] = cluster.wait(lambda: history(cluster)["notices"], "the notice")
    assert notice["causes"][0]["host"] == "b"
    assert "host b (rank 1) is slow" in cluster.ftd("history", cluster.job).stdout
    assert cluster.generation == first
    cluster.finish()
