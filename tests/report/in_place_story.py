"""A ledger in which a job takes each path of recovery."""

from ftd.protocol.records import Cause, Ended, InPlace, Resumed
from tests.report.support import Chronicle

WHY = "rank 0's host is gone, and the script never reads run.rank"


def each_path():
    """Its steps take 1 s. Only steps 78 and 79, and 95 to 99, are done twice."""
    job = Chronicle()
    job.run(0, 1, "abc")
    job.add(2, Resumed(1))

    def change(at, hosts, *causes, reached, **fields):
        job.generation(at, hosts, *causes, reached=reached, step_s=1, **fields)
        job.add(at + 1, Resumed(1))

    lost = [Cause("lost", host, detail="no answer") for host in "abc"]
    change(21, "ab", lost[2], reached=20, in_place=InPlace(1, 24, 20))
    change(41, "a", lost[1], reached=40, restore=job.memory(30), in_place=InPlace(1, 24, 40))
    joins = InPlace(1, 24, 60, ("d",))
    change(61, "ad", Cause("joined", "d"), reached=60, restore=job.memory(60), in_place=joins)
    reloads = InPlace(1, 24, 78, ("e",), reloads=True)
    change(81, "ae", Cause("drained", "d"), reached=80, restore=job.memory(78), in_place=reloads)
    causes = Cause("restarted", detail=WHY), Cause("drained", "a")
    change(103, "e", *causes, reached=100, restore=job.memory(95))
    job.add(113, Ended("finished", "after step 105", reached=105))
    return job
