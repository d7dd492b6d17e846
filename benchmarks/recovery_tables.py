"""The recovery benchmark's results as Markdown, with each target beside its figure."""

from collections.abc import Iterable
from statistics import median

from recovery_faults import FAULTS, PHASES, SYSTEMS
from recovery_studies import LOSS_EVERY_S
from report import MISSED, table, verdict

Cells = dict[str, list[dict]]

TIMES_SOONER = {"trainer": 25, "host": 25, "frozen": 6, "unmodified": 10}  # than torchrun
NO_LATER_THAN_TORCHFT = ("trainer", "host")
WITHIN_S = {"join": 1, "drain": 1, "hang": 15, "slow": 15, "slow-input": 15, "slow-backward": 15}
BEYOND_SETUP_S = 1
NOTICE_STEPS, GOODPUT, COPIES = 100, 0.95, 6


def values(trials: Iterable[dict], key: str = "seconds") -> list[float]:
    return [trial[key] for trial in trials if trial.get(key) is not None]


def middle(trials: Iterable[dict], key: str = "seconds") -> float | None:
    """Of the trials that recovered, which flatters a system that sometimes does not."""
    return median(found) if (found := values(trials, key)) else None


def trials_of(cells: Cells, system: str, fault: str) -> list[dict]:
    """The script without hooks is set beside torchrun's loss of an ordinary host."""
    if fault == "unmodified":
        return cells.get(
            {"ftd": "unmodified/unmodified", "torchrun": "torchrun/host"}.get(system), []
        )
    return cells.get(f"{system}/{fault}", [])


def spread(numbers: list[float], form: str = ".2f") -> str:
    if not numbers:
        return ""
    span = f" ({min(numbers):{form}} to {max(numbers):{form}})" if len(numbers) > 1 else ""
    return f"{median(numbers):{form}}{span}"


def seconds_of(trials: list[dict]) -> str:
    recovered = values(trials)
    if len(recovered) == len(trials):
        return spread(recovered)
    never = f"none in {max(values(trials, 'limit_s')):g} s"
    if not recovered:
        return never
    return f"{spread(recovered)}; {never} in {len(trials) - len(recovered)} of {len(trials)}"


def _targets(cells: Cells, name: str) -> str:
    ours, torchrun, torchft = (middle(trials_of(cells, system, name)) for system in SYSTEMS)
    trials, verdicts = trials_of(cells, "ftd", name), []
    if len(values(trials)) < len(trials):
        return verdict("recover every time", False)
    if ours and torchrun and (times := TIMES_SOONER.get(name)):
        verdicts.append(verdict(f"{times}x", torchrun / ours >= times))
    if ours and torchft and name in NO_LATER_THAN_TORCHFT:
        verdicts.append(verdict("no later than torchft", ours <= torchft))
    if ours and name in WITHIN_S:
        verdicts.append(verdict(f"{WITHIN_S[name]} s", ours < WITHIN_S[name]))
    if ours and (setup_s := FAULTS[name].setup_s):
        is_met = ours - setup_s < BEYOND_SETUP_S
        verdicts.append(verdict(f"the set-up and {BEYOND_SETUP_S} s", is_met))
    return "; ".join(verdicts)


def _recoveries(cells: Cells, names: list[str]) -> str:
    rows = []
    for name in names:
        trials = [trials_of(cells, system, name) for system in SYSTEMS]
        ours, torchrun = middle(trials[0]), middle(trials[1])
        sooner = f"{torchrun / ours:.1f}x" if ours and torchrun else ""
        rows.append((FAULTS[name].title, *map(seconds_of, trials), sooner, _targets(cells, name)))
    return table(("Fault", *(f"{s}, s" for s in SYSTEMS), "Sooner than torchrun", "Target"), rows)


def _restarts(cells: Cells, names: list[str]) -> str:
    measures = [("started_s", system, ".2f") for system in SYSTEMS]
    measures += [("redone", system, "g") for system in SYSTEMS]
    rows = []
    for name in names:
        row = []
        for key, system, form in measures:
            trials = trials_of(cells, system, name)
            found = middle(trials, key)
            row.append(
                f"{found:{form}}" if found is not None else "no restart" * any(values(trials))
            )
        rows.append((FAULTS[name].title, *row))
    starts = (f"Trainers start, s: {system}" for system in SYSTEMS)
    return table(("Fault", *starts, *(f"Steps redone: {system}" for system in SYSTEMS)), rows)


def _phases(cells: Cells, names: list[str]) -> str:
    titled = {FAULTS[name].title: trials_of(cells, "ftd", name) for name in names}
    titled["One of two hosts killed"] = cells.get("ftd/small", [])
    titled["The same with 1 GiB"] = cells.get("ftd/large", [])
    phases = [*PHASES, "step"]
    rows = [
        (title, *(f"{1000 * middle(splits, phase):.0f}" for phase in phases))
        for title, trials in titled.items()
        if (splits := values(trials, "phases"))
    ]
    return table(("ftd, ms", *(phase.capitalize() for phase in phases)), rows)


def _studies(cells: Cells) -> str:
    rows = []
    if trials := cells.get("ftd/slight"):
        steps = values(trials, "steps")
        is_met = len(steps) == len(trials) and median(steps) <= NOTICE_STEPS
        missing = f"; never in {len(trials) - len(steps)}" * (len(steps) < len(trials))
        figure, target = spread(steps, "g") + missing, verdict(f"{NOTICE_STEPS}", is_met)
        rows.append(("Steps until a 1.3x slower host is reported", figure, target))
    if trials := cells.get("ftd/goodput"):
        share = sum(values(trials, "steps")) / sum(values(trials, "undisturbed"))
        title = f"Share of an undisturbed run's steps, with a host lost every {LOSS_EVERY_S} s"
        rows.append((title, f"{share:.1%}", verdict(f"{GOODPUT:.0%}", share >= GOODPUT)))
    small, large = cells.get("ftd/small", []), cells.get("ftd/large", [])
    if len(values(small + large)) < len(small + large):
        rows.append(("1 GiB of state", seconds_of(small + large), verdict("recover", False)))
    elif small and large:
        added = middle(large) - middle(small)
        copy, fresh = middle(large, "copy_s"), middle(large, "fresh_copy_s")
        figure = (
            f"{added:.2f} s: {added / copy:.1f} copies of {copy:.3f} s into touched memory, "
            f"or {added / fresh:.1f} of {fresh:.3f} s into new memory"
        )
        target = verdict(f"{COPIES} copies into touched memory", added <= COPIES * copy)
        rows.append(("Added to a recovery by 1 GiB of state", figure, target))
    return table(("Measure", "Result", "Target"), rows)


def print_tables(machine: str, cells: Cells) -> bool:
    """Returns whether a target was missed."""
    names = [name for name in FAULTS if any(cell.endswith(f"/{name}") for cell in cells)]
    tables = [_recoveries(cells, names), _restarts(cells, names), _phases(cells, names)]
    tables = [text for text in (*tables, _studies(cells)) if text.count("\n") > 1]
    print(f"\n{machine}", *tables, sep="\n\n")
    return any(MISSED in text for text in tables)
