"""What to preload, from the script's source: its imports and its settings, in their order."""

from collections.abc import Iterable, Sequence

from ftd.launcher.processes.env_scan import Event, Imports, Sets, When
from ftd.launcher.processes.extras.log import is_text
from ftd.protocol.forkserver import Import, Setting, Step

INTEGRATIONS = ("trainer_hooks.lightning", "trainer_hooks.transformers")
# Imported even from inside a function, as a script that has an integration is sure to need them.
_FRAMEWORKS = (
    *INTEGRATIONS,
    *("accelerate", "datasets", "lightning", "peft", "pytorch_lightning", "torchmetrics"),
    *("transformers", "trl"),
)


def is_within(name: str, packages: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def plan_steps(events: Sequence[Event], named: Sequence[str]) -> list[Step]:
    """Returns nothing unless modules are named, or the script uses an integration."""
    imports = [event for event in events if isinstance(event, Imports)]
    if not named and not any(is_within(event.step.target, INTEGRATIONS) for event in imports):
        return []
    steps: list[Step] = []
    for event in _in_likely_order(events):
        if isinstance(event, Sets) and is_text(event.name):
            is_known = event.when == When.CERTAIN and is_text(event.value or "")
            steps.append(Setting(event.name, event.value if is_known else None))
        elif isinstance(event, Imports) and event.step not in steps:
            target = event.step.target
            is_sure = event.when == When.CERTAIN or is_within(target, _FRAMEWORKS)
            is_hooks = is_within(target, INTEGRATIONS)
            if is_within(target, named) or is_hooks or (event.is_installed and is_sure):
                steps.append(event.step)
    return [*steps, *map(Import, named)]


def _in_likely_order(events: Sequence[Event]) -> list[Event]:
    """Puts the imports in functions after those at the top of the files."""
    places = {i: event.when for i, event in enumerate(events) if isinstance(event, Imports)}
    last = max((i for i, when in places.items() if when == When.CERTAIN), default=0)
    late = {i for i, when in places.items() if when == When.IN_A_FUNCTION}
    order = sorted(range(len(events)), key=lambda i: (i > last or i in late, i))
    return [events[i] for i in order]
