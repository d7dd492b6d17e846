"""Compares the ranks' digests of one snapshot, and finds stand-ins for ranks that were lost.

A rescue has no file from the rank that died. It is exact only if some survivor is known to hold the
same values as that rank did, so every doubt here ends in a refusal with its reason.
"""

from collections.abc import Collection, Iterable, Set

from ftd.core.incidents import rank_span
from ftd.protocol.consistency import IN_USE, Comparison, Difference, Digest, Section, StandIn

RANKS_NAMED = 16

# For each section, the sets of ranks that are equal in it, by digest.
Classes = dict[Section, dict[int, set[int]]]


def classify(digests: Iterable[Digest]) -> Classes:
    """Groups the ranks by digest, for each section of the state."""
    classes: Classes = {}
    for digest in digests:
        by_value = classes.setdefault(digest.section, {})
        by_value.setdefault(digest.value, set()).update(digest.ranks)
    return classes


def find_differences(classes: Classes, ranks: int) -> list[Difference]:
    """Returns one difference for each entry and kind. `ranks` is how many gave their digests."""
    found: dict[Section, Difference] = {}
    for section, by_value in sorted(classes.items()):
        firsts = sorted(map(min, by_value.values()))
        lacking = not section.group and sum(map(len, by_value.values())) < ranks
        if len(firsts) > 1 or lacking:
            found.setdefault(section.whole, Difference(section, tuple(firsts[:2])))
    return list(found.values())


def stand_in(
    now: Classes, before: Classes, differing: Collection[Section], present: Set[int], size: int
) -> Comparison | str:
    """How a snapshot that lacks some ranks' files can be restored, or why it cannot.

    `before` is the last snapshot with every rank, if one is at hand, and `differing` is what has
    ever differed.
    """
    lost = [rank for rank in range(size) if rank not in present]
    who = f"rank {rank_span(lost[:RANKS_NAMED])}"
    found = {d.section.whole: d for d in find_differences(now, len(present))}
    for section in differing:
        found.setdefault(section, Difference(section, (min(present),)))
    twins: dict[tuple[str, int], int] = {}
    for section in sorted(found):
        equal = list(before.get(section, {}).values())
        if section.kind == "random":
            in_use = before.get(Section(section.entry, "random", IN_USE), {}).values()
            twins |= {(section.entry, r): r for r in lost if any(r in ranks for ranks in in_use)}
            twins |= _random_twins(section, now, equal, lost, present)
        elif section.kind == "buffers" and 0 in present:
            continue  # DDP overwrites the others'
        elif _is_only_rank_0s(section, now, equal, present, size):
            twins |= {(section.entry, rank): min(present - {0}) for rank in lost}
        else:
            return f"{who} took its own {section.entry} with it"
    for section in before if 0 in lost else ():
        # What the survivors have left alone may be what only rank 0 updates, like a best score.
        if section.kind == "scripted" and now.get(section, {}).keys() <= before[section].keys():
            return f"rank 0 alone may have changed {section.entry} since the last snapshot"
    stand_ins = tuple(StandIn(entry, rank, twin) for (entry, rank), twin in twins.items())
    return Comparison(tuple(found.values()), stand_ins)


def _is_only_rank_0s(
    section: Section, now: Classes, equal: list[set[int]], present: Set[int], size: int
) -> bool:
    """Whether the other ranks were and are alike, so that any of them stands in for another."""
    if section.kind not in ("values", "scripted") or 0 not in present or len(present) == 1:
        return False
    still = list(now.get(section, {}).values())
    if equal == still == [{0}]:
        return True
    return set(range(1, size)) in equal and any(present - {0} <= ranks for ranks in still)


def _random_twins(
    section: Section, now: Classes, equal: list[set[int]], lost: list[int], present: Set[int]
) -> dict[tuple[str, int], int]:
    """Pairs each lost rank with one whose generator was equal to it, and has moved alike."""
    twins: dict[tuple[str, int], int] = {}
    for ranks in equal:
        survivors = ranks & present
        still_equal = any(survivors <= still for still in now.get(section, {}).values())
        if len(ranks) > 1 and still_equal:
            twin = min(survivors or ranks)
            twins |= {(section.entry, rank): twin for rank in lost if rank in ranks}
    return twins
