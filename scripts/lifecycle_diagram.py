"""Rewrites the phases in docs/concepts.md from the tables in `ftd.core.lifecycle`."""

import re
from pathlib import Path

from ftd.core.lifecycle import STOPPING, TRAINING, Phase, Transition

PAGE = Path(__file__).parents[1] / "docs" / "concepts.md"
GENERATED = re.compile(r"(?s)(?<=<!-- scripts/lifecycle_diagram.py -->\n).*?(?=<!-- end -->)")
GROUPS = {"training": TRAINING, "stopping": STOPPING}


def names(phases):
    """A group stands for its phases, if all of them are there."""
    whole = {p: name for name, group in GROUPS.items() if {*group} <= {*phases} for p in group}
    return list(dict.fromkeys(whole.get(p, p.name.lower()) for p in Phase if p in phases))


def diagram():
    edges = {(s, t.target) for t in Transition for s in t.sources if s is not t.target}
    targets = {}
    for target in Phase:
        for source in names([s for s, t in edges if t is target]):
            targets.setdefault(source, []).append(target)
    yield "flowchart LR"
    for name, group in GROUPS.items():
        yield from (
            f"    subgraph {name}",
            *(f"        {p.name.lower()}" for p in group),
            "    end",
        )
    for source in dict.fromkeys(n for p in Phase for n in (*names([p]), *groups_of(p))):
        if source in targets:
            yield f"    {source} --> {' & '.join(names(targets[source]))}"


def groups_of(phase):
    return [name for name, group in GROUPS.items() if phase in group]


def section():
    lines = ["```mermaid", *diagram(), "```", "", "| Phase | What happens |", "|---|---|"]
    lines += [f"| {phase.name.lower()} | {phase.value} |" for phase in Phase]
    lines += ["", "| From | To | When |", "|---|---|---|"]
    lines += [
        f"| {', '.join(names(row.sources))} | {row.target.name.lower()} | {row.reason} |"
        for row in Transition
    ]
    return "\n".join(lines) + "\n"


def updated(page):
    page, found = GENERATED.subn(lambda _: section(), page)
    if found != 1:
        raise SystemExit(f"{PAGE} must have one generated section, between its two markers")
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
