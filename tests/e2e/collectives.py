"""A job that runs collectives_train.py: faults at chosen collectives, and the plain replay."""

import json
from collections import defaultdict
from pathlib import Path

import torch

from ftd.cli.common.client import ask
from ftd.protocol.control import DrainAccepted, DrainRequest
from tests.chaos.paths import path_of
from tests.e2e import workload

SETTLED = 3  # steps of a generation, after which DDP has reordered its buckets


class Job:
    def __init__(self, cluster, parallel, hosts, *options):
        self.cluster, self.hosts, self._is_sharded = cluster, hosts, parallel == "hsdp"
        self.steps = defaultdict(lambda: defaultdict(list))  # "stepped" by generation and host
        self._known = 0
        cluster.script = Path(__file__).with_name("collectives_train.py")
        options = "--in-place", "--nnodes", f"2:{len(hosts)}", "--max-restarts", 10**4, *options
        cluster.configure(*options, arguments=[parallel])
        cluster.start(*hosts)
        self.generation = -1
        self.await_everyone(steps=SETTLED + 4)

    def wait(self, condition, what):
        return self.cluster.wait(condition, what, patience=60, poll_s=0.02)

    def newest(self, hosts, steps):
        """The newest generation, if it is a new one and just these hosts have finished `steps`."""
        new = self.cluster.events("stepped")[self._known :]
        self._known += len(new)
        for event in new:
            self.steps[event["generation"]][event["host"]].append(event)
        number = max(self.steps, default=-1)
        done = {host: each for host, each in self.steps[number].items() if len(each) >= steps}
        is_whole = set(done) == set(hosts) and done[hosts[0]][0]["world"] == len(hosts)
        return number if is_whole and number > self.generation else None

    def await_everyone(self, steps=SETTLED):
        """Ends the waits that the restart policy gives a host for failing again and again."""

        def all_train():
            if number := self.newest(self.hosts, steps):
                return number
            members = {m["name"] for g in self.records[-1:] for m in g["members"]}
            for name in set(self.hosts) - members if self.generation > 0 else ():
                self.order(name, drained=False)
            return None

        self.generation = self.wait(all_train, "every host to train")

    def order(self, name, drained):
        ask(self.cluster.socket(name), DrainRequest(name, drained=drained), DrainAccepted)

    @property
    def records(self):
        return self.cluster.records("generation")

    @property
    def pids(self):
        return {host: each[0]["pid"] for host, each in self.steps[self.generation].items()}

    def collectives(self, parity):
        """Those of a real step, which must be the same on every rank."""
        (labels,) = {
            tuple(event["collectives"])
            for each in self.steps[self.generation].values()
            for event in each[SETTLED:]
            if event["step"] % 2 == parity
        }
        return labels

    def strike(self, how, rank, parity, number, label):
        """Returns what the victim logged as it waited, and the paths until all train again."""
        cluster, first = self.cluster, self.generation + 1
        known = len(cluster.events("waiting"))
        (cluster.folder / "order").write_text(json.dumps([parity, number]))
        (cluster.folder / "order").rename(cluster.folder / f"order-{rank}")
        (victim,) = self.wait(lambda: cluster.events("waiting")[known:], "the victim")
        assert (victim["label"], victim["generation"]) == (label, self.generation), cluster.logs()
        if label == "barrier: between rounds":
            self.wait(lambda: True in self.barriers(victim).values(), "a rank to pass the barrier")
        getattr(self, f"_{how}")(victim["host"])
        self.await_everyone()
        return victim, [path_of(record) for record in self.records[first : self.generation + 1]]

    def barriers(self, victim):
        """Whether each other host passed the barrier of the victim's step."""
        step = {key: victim[key] for key in ("generation", "step")}
        events = self.cluster.events("barrier", **step)
        return {e["host"]: e["passed"] for e in events if e["host"] != victim["host"]}

    def _cut(self, name):
        (self.cluster.folder / "cut").touch()

    def _kill(self, name):
        self.cluster.trainer(name).kill()

    def _freeze(self, name):
        self.cluster.freeze(name)
        self.wait(lambda: self.cluster.events("stepped")[-1]["generation"] > self.generation, name)
        (self.cluster.folder / "thawed").touch()
        self.cluster.thaw(name)

    def finish(self):
        """Holds all that any rank logged in any generation to a plain single process's."""
        cluster = self.cluster
        (cluster.folder / "finish").touch()
        assert set(cluster.exit_codes().values()) == {0}, cluster.logs()
        assert "Traceback" not in cluster.logs()
        final = torch.load(cluster.folder / "final.pt")
        weights, losses, gradients = replay(cluster._surviving_batches(final["steps"]))
        torch.testing.assert_close(final["weights"], weights, rtol=0, atol=1e-9)
        for event in cluster.events("stepped"):
            step, metrics = event["step"], event["metrics"]
            assert event["clock"] == step + 1, event
            assert len(metrics) == 2 * (step % 2 == 0), event
            assert all(abs(value - losses[step]) < 1e-9 for value in metrics.values()), event
        for event in cluster.events("gradients"):
            for logged, whole in zip(event["values"], gradients[event["step"]], strict=True):
                own = whole.chunk(2)[event["rank"] % 2] if self._is_sharded else whole
                assert (torch.tensor(logged, dtype=own.dtype) - own).abs().max() < 1e-9, event


def replay(batches):
    """Returns the weights, and each step's loss and the gradients that its optimizer saw."""
    net, (_, x, y) = workload.model(clocked=True), workload.dataset().tensors
    optimizer, scheduler = workload.optimizer_and_scheduler(net.parameters())
    losses, gradients = [], []
    for step, ids in enumerate(map(torch.tensor, batches)):
        loss = workload.token_loss(net(x[ids]), y[ids], ids)
        loss.backward()
        if step % 2 == 0:
            torch.nn.utils.clip_grad_norm_(net.parameters(), workload.MAX_NORM)
        losses.append(loss.item())
        gradients.append([each.grad for each in net.parameters()])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return net.state_dict(), losses, gradients
