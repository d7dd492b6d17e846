"""Which path each recovery took, by the ledger and by the trainers' own process ids."""

from collections import Counter, defaultdict
from typing import NamedTuple


class Paths(NamedTuple):
    taken: Counter
    why_restarted: Counter
    rank_0_replaced: int  # in place
    most_survived: int  # by one process

    @property
    def in_place(self):
        return self.taken.total() - self.taken["restarted"]


def count_paths(generations, restored):
    """`restored` has what each trainer logged as it began a generation."""
    processes = defaultdict(list)
    for event in restored:
        processes[event["generation"]].append((event["host"], event["pid"]))
    taken, why_restarted, lived, replaced = Counter(), Counter(), Counter(), 0
    training = [record for record in generations if record["training"]]
    for before, record in zip([None, *training], training, strict=False):
        in_place = record["in_place"]
        kept = {m["name"] for m in record["members"] if _is_kept(m, in_place)}
        for host, pid in processes[record["number"]]:
            assert ((host, pid) in lived) == (host in kept), (
                f"the ledger is wrong about the process of {host} in generation {record['number']}"
            )
            lived[host, pid] += 1
        if before is None:
            continue
        taken[path_of(record)] += 1
        if in_place:
            replaced += record["members"][0]["name"] != before["members"][0]["name"]
        else:
            reasons = [c["detail"] for c in record["causes"] if c["kind"] == "restarted"]
            why_restarted[reasons[0] if reasons else "the job had waited for hosts"] += 1
    return Paths(taken, why_restarted, replaced, max(lived.values()) - 1)


def path_of(record):
    if not (in_place := record["in_place"]):
        return "restarted"
    if in_place["reloads"]:
        return "reloaded"
    return "admitted" if in_place["joiners"] else "carried on"


def _is_kept(member, in_place):
    return bool(in_place) and member["nonce"] not in in_place["joiners"]
