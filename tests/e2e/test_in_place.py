"""Jobs with `--in-place`, whose surviving trainers keep their processes."""


def pids(cluster, generation):
    return {e["host"]: e["pid"] for e in cluster.events("restored", generation=generation)}


class Changes:
    """Follows a job from one generation to the next, and checks which processes it keeps."""

    def __init__(self, cluster, hosts):
        self.cluster, self.generation = cluster, cluster.trains(hosts, steps=8)

    def to(self, hosts, kept, lost=0):
        """Waits until `hosts` train. Those in `kept` must do so in the processes that they had."""
        cluster, before = self.cluster, self.processes()
        self.generation = cluster.trains(hosts, after=self.generation)
        same = {host for host, _ in before & self.processes()}
        assert same == set(kept), cluster.logs()
        assert lost is None or cluster.steps_lost(self.generation) <= lost, cluster.logs()

    def processes(self):
        restored = self.cluster.events("restored", generation=self.generation)
        return {(event["host"], event["pid"]) for event in restored}

    @property
    def record(self):
        return self.cluster.records("generation")[self.generation]


def stands_by(cluster, name, times=1):
    cluster.wait(lambda: cluster.output(name).count("standing by") >= times, f"{name} to stand by")


def test_ddp_through_each_cause(cluster):
    hang = "os.path.exists(f'hang-{host}') and (os.unlink(f'hang-{host}'), time.sleep(999))"
    cluster.configure("--in-place", "--nnodes", "2:4", arguments=["--inject", hang])
    cluster.start(*"abc")
    job = Changes(cluster, "abc")

    cluster.start("d")
    job.to("abcd", kept="abc")
    cluster.trainer("c").kill()
    job.to("abcd", kept="abd")
    cluster.freeze("b")
    job.to("acd", kept="acd")
    cluster.thaw("b")
    job.to("abcd", kept="acd")
    cluster.kill("a")  # the coordinator, with rank 0 and c10d's TCPStore
    job.to("bcd", kept="bcd")
    cluster.ftd("drain", "c", via="d")
    job.to("bd", kept="bd")
    cluster.ftd("undrain", "c", via="b")
    job.to("bcd", kept="bd")
    (cluster.folder / "hang-b").touch()
    job.to("bcd", kept="cd")

    cluster.finish()
    assert "Traceback" not in cluster.logs()
    first = next(g["number"] for g in cluster.records("generation") if g["training"])
    assert all(g["in_place"] for g in cluster.records("generation")[first + 1 :])


def test_hsdp_drops_a_replica_and_regains_it(cluster):
    options = "--in-place", "--nnodes", "2:4", "--world-multiple", 2
    cluster.configure(*options, arguments=["--parallel", "hsdp"])
    cluster.start(*"abcd")
    job = Changes(cluster, "abcd")
    cluster.freeze("b")
    job.to("cd", kept="cd")
    cluster.thaw("b")
    job.to("abcd", kept="cd")
    cluster.finish()


def test_fsdp2_takes_a_spare_for_any_rank_and_restarts_at_another_size(cluster):
    cluster.configure("--in-place", "--nnodes", "2:3", arguments=["--parallel", "fsdp"])
    cluster.start(*"abc")
    job = Changes(cluster, "abc")
    cluster.start("d")
    stands_by(cluster, "d")
    cluster.kill("a")
    job.to("bcd", kept="bc", lost=None)
    assert job.record["in_place"]["reloads"]
    cluster.kill("c")
    job.to("bd", kept="", lost=None)
    assert "restarted" in [cause["kind"] for cause in job.record["causes"]]
    cluster.finish()
