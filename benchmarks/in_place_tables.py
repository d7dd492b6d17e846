"""The results of the benchmark of recovery in place: tables with targets, a chart, and costs."""

from statistics import median

from in_place_studies import BARRIER_HOSTS
from in_place_workloads import FAULTS, SYSTEMS, WORKLOADS
from recovery_chart import draw_groups
from recovery_faults import IN_PLACE_PHASES, STEPS_AFTER
from recovery_jobs import IN_PLACE
from recovery_tables import Cells, middle, seconds_of, spread, values
from recovery_workload import LONG_SETUP_S, STEP_S
from report import MISSED, table, verdict

ORDER = ("trainer", "host", "first", "frozen", "hang", "slow", "join", "drain")
WITHIN_S = dict.fromkeys(("trainer", "host", "first"), 0.3) | dict.fromkeys(("join", "drain"), 0.15)
WITHIN_S |= {"frozen": 2, "hang": 5}
TIMES_SOONER = 50  # than torchrun
BARRIER_SHARE = 0.03


def _flaws(trials: list[dict]) -> list[str]:
    """Returns a verdict for each thing that every trial of ftd's must show, and some did not."""
    if len(values(trials)) < len(trials):
        return [verdict("recover every time", False)]
    musts = {
        "in place": all(values(trials, "in_place")),
        "compile nothing": not any(values(trials, "compiled")),
    }
    return [verdict(must, False) for must, is_met in musts.items() if not is_met]


def _targets(name: str, ours: list[dict], torchft: list[dict], torchrun: list[dict]) -> str:
    verdicts = _flaws(ours)
    if (seconds := middle(ours)) is None:
        return "; ".join(verdicts)
    if name in WITHIN_S:
        verdicts.append(verdict(f"{WITHIN_S[name]} s", seconds < WITHIN_S[name]))
    if torchft and not FAULTS[name].is_planned:
        theirs = middle(torchft) or max(values(torchft, "limit_s"))
        verdicts.append(verdict("ahead of torchft", seconds < theirs))
    if torchrun:
        times = (middle(torchrun) or max(values(torchrun, "limit_s"))) / seconds
        verdicts.append(verdict(f"{TIMES_SOONER}x torchrun ({times:.0f}x)", times >= TIMES_SOONER))
    return "; ".join(verdicts)


def _trials(cells: Cells, workload: str, name: str) -> list[list[dict]]:
    return [cells.get(f"{workload}/{system}/{name}", []) for system in SYSTEMS]


def _recoveries(cells: Cells, workload: str) -> str:
    rows = [
        (FAULTS[name].title, *map(seconds_of, trials), _targets(name, *trials))
        for name in ORDER
        if any(trials := _trials(cells, workload, name))
    ]
    return table((WORKLOADS[workload].title, "`--in-place`", *SYSTEMS[1:], "Target"), rows)


def _phases(cells: Cells) -> str:
    titled = {
        f"{FAULTS[name].title}, {workload.title}": cells.get(f"{key}/{IN_PLACE}/{name}", [])
        for key, workload in WORKLOADS.items()
        for name in ORDER
    }
    titled["One of two hosts killed"] = cells.get("small", [])
    titled["The same with 1 GiB of frozen weights"] = cells.get("large", [])
    phases, rows = [*IN_PLACE_PHASES, "step"], []
    for title, trials in titled.items():
        if splits := values(trials, "phases"):
            seconds = [*(middle(splits, phase) for phase in phases), middle(trials, "next_s")]
            rows.append((title, *(f"{1000 * each:,.0f}" for each in seconds)))
    return table(("ms", *map(str.capitalize, phases), f"Longest of the next {STEPS_AFTER}"), rows)


def _barrier_costs(cells: Cells, cell: str = "barrier") -> list[float]:
    return [trial["in_place_s"] - trial["plain_s"] for trial in cells.get(cell, [])]


def _studies(cells: Cells) -> str:
    rows = []
    small, large = cells.get("small", []), cells.get("large", [])
    title = "Added to a shrink by 1 GiB of frozen weights"
    if flaws := _flaws(small + large):
        rows.append((title, seconds_of(small + large), "; ".join(flaws)))
    elif small and large:
        added = middle(large) - middle(small)
        rows.append((title, f"{1000 * added:.0f} ms", verdict("one step", added <= STEP_S)))
    for cell, hosts in BARRIER_HOSTS.items():
        if added := _barrier_costs(cells, cell):
            plain_ms, share = 1000 * middle(cells[cell], "plain_s"), median(added) / STEP_S
            title = f"Added by `--in-place` to a mean step of {plain_ms:.1f} ms, on {hosts} hosts"
            figure = f"{spread([1000 * each for each in added])} ms: {share:.1%} of 50 ms"
            rows.append((title, figure, verdict(f"{BARRIER_SHARE:.0%}", share <= BARRIER_SHARE)))
    return table(("Measure", "Result", "Target"), rows)


def print_tables(machine: str, cells: Cells) -> bool:
    """Returns whether a target was missed."""
    tables = [*(_recoveries(cells, workload) for workload in WORKLOADS), _studies(cells)]
    tables = [text for text in (*tables, _phases(cells)) if text.count("\n") > 1]
    print(f"\n{machine}", *tables, sep="\n\n")
    return any(MISSED in text for text in tables)


def chart(cells: Cells) -> str:
    groups = {
        FAULTS[name].title: dict(
            zip(("ftd", *SYSTEMS[1:]), _trials(cells, "setup", name), strict=True)
        )
        for name in ORDER
    }
    return draw_groups(groups, f", with --in-place and a {WORKLOADS['setup'].title}")


def costs(cells: Cells) -> dict[str, float]:
    """Returns what the goodput model takes from a run, or nothing if the run lacks some of it."""
    host, frozen, join = (
        middle(cells.get(f"setup/{IN_PLACE}/{name}", [])) for name in ("host", "frozen", "join")
    )
    restart, added = middle(cells.get("setup/torchrun/host", [])), _barrier_costs(cells)
    if not (host and frozen and join and restart and added):
        return {}
    seconds = {
        "import_s": restart - LONG_SETUP_S - STEP_S,
        "notice_s": frozen - host,
        "shrink_s": host - STEP_S,
        "admit_s": join - STEP_S,
        "barrier_s": max(median(added), 0),
    }
    return {name: round(value, 4) for name, value in seconds.items()}
