"""What a resumed script has changed, and which of its entries start afresh."""

import re
import shlex
from collections.abc import Iterator, Sequence

from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.entries.optimizers import OptimizerEntry
from trainer_hooks.state.entries.origin import FORM, Origin, changed_files, settings
from trainer_hooks.state.entries.schedulers import SchedulerEntry
from trainer_hooks.state.interface import StateError, listed

GROUPS = ".param_groups"
_OVERRIDES_NAMED = 12

_Override = tuple[str, str, str, str]  # entry, key, the script's value and the checkpoint's


def check_fresh(keys: Sequence[str], inventory: Inventory, saved: Sequence[str] = ()) -> None:
    """Raises if a `--fresh` key names nothing in the state, nor anything in `saved`."""
    valid = [entry.name for entry in inventory.entries]
    valid += [f"{entry.name}{GROUPS}" for entry in inventory.optimizers]
    for key in keys:
        if key not in valid and key not in saved:
            raise StateError(f"--fresh {key} names nothing in the state; give {', '.join(valid)}")


class ScriptChanges:
    """Compares the script, before its restore, with the one that saved the snapshot."""

    def __init__(self, inventory: Inventory, now: Origin, then: Origin) -> None:
        self._inventory, self._now, self._then = inventory, now, then
        # A process that has trained knows the code that it runs, whatever is on disk by now.
        loaded = {name for name, digest in then.code.items() if now.code.get(name) == digest}
        others = {name: digest for name, digest in then.code.items() if name not in loaded}
        self._files = list(changed_files(others, now.started_at))
        self._is_new_run = now.launch != then.launch and bool(then.launch)
        self.fresh = {k for k in now.fresh if k not in then.fresh or self._has_new_options(k)}

    def _has_new_options(self, key: str) -> bool:
        """Whether the user has changed an optimizer's options since `--fresh` last kept them.

        A requeued command is no such change, nor is a rate that follows the world size.
        """
        name = key.removesuffix(GROUPS)
        is_changed = key != name and self._then.built.get(name) != self._now.built.get(name)
        return is_changed and (self._is_new_run or bool(self._files))

    def has_same_form(self, name: str) -> bool | None:
        """Whether the script built an entry with the groups and frozen parameters it had before.

        If so, training made any difference in them. None if the snapshot does not say.
        """
        then = self._then.built.get(name)
        return None if then is None else then.get(FORM) == self._now.built[name].get(FORM)

    def added_keys(self, name: str) -> set[str]:
        """Returns the keys of a dict entry that the script which saved it did not have."""
        then = self._then.built.get(name)
        return set() if then is None else self._now.built[name].keys() - then.keys()

    def conclude(self, rank: int) -> str:
        """Returns a description of what has changed, and updates the origin. Call it last."""
        now, then = self._now, self._then
        files, is_new_run = listed(self._files), self._is_new_run
        changes = [f"the code has changed in {files}"] * bool(files)
        if is_new_run and (arguments := _changed_arguments(then.arguments, now.arguments)):
            changes.append(f"the arguments have changed ({arguments})")
        overrides = list(self._find_overrides(of_objects=bool(changes)))
        overridden = " ".join(f"{name}.{key}={own}" for name, key, own, _ in overrides)
        if overrides and (changes or overridden != then.overridden):
            names = {
                entry.name for entry in self._inventory.entries if isinstance(entry, SchedulerEntry)
            }
            restarts = any(name in names for name, *_ in overrides)
            changes.append(_described(overrides, restarts))
        now.overridden = overridden or then.overridden
        if self.fresh:
            replaced = listed(text for e in self._inventory.optimizers for text in e.replaced)
            kept = f"--fresh keeps what the script built for {listed(sorted(self.fresh))}"
            changes.append(kept + f" ({replaced})" * bool(replaced))
        elif now.fresh and is_new_run:
            changes.append(f"--fresh {listed(now.fresh)} was applied before, and is now ignored")
        for name in now.built.keys() & then.built.keys():
            if self.fresh.isdisjoint((name, f"{name}{GROUPS}")):
                now.built[name] |= {k: v for k, v in then.built[name].items() if k != FORM}
        if rank > 0:  # only its host's copy of the code can be news
            return f"the code has changed in {files}" if files and not is_new_run else ""
        return "; ".join(changes)

    def _find_overrides(self, of_objects: bool) -> Iterator[_Override]:
        """Yields the settings that the script has changed, and the restore has set back."""
        for entry in self._inventory.entries:
            is_optimizer = isinstance(entry, OptimizerEntry)
            # Other objects hold all sorts of things, such as the time at which they were made.
            if not (is_optimizer or of_objects or not entry.is_scripted):
                continue
            own, restored = self._now.built[entry.name], settings(entry)
            before = self._then.built.get(entry.name, restored if is_optimizer else own)
            seen = set()
            for key, value in own.items():
                group, _, option = key.rpartition(".")
                # Without the values as built, a schedule's progress would look like a change.
                is_scheduled = (
                    option == "lr" and f"{group}.initial_lr" in own and before is restored
                )
                if key == FORM or is_scheduled or (option, value) in seen:
                    continue
                if before.get(key, value) != value != restored.get(key, value) and value:
                    seen |= {(option, value), (f"initial_{option}", value)}
                    yield entry.name, key, value, restored[key]


def _described(overrides: list[_Override], has_scheduler: bool) -> str:
    named = overrides[:_OVERRIDES_NAMED]
    texts = (f"{name}.{key} is {saved}, not {own}" for name, key, own, saved in overrides)
    values = listed(texts, limit=_OVERRIDES_NAMED)
    keys = dict.fromkeys(name + GROUPS * key.startswith(GROUPS[1:]) for name, key, _, _ in named)
    options = " ".join(f"--fresh {key}" for key in keys)
    effect = "takes the script's" + ", and starts the schedule again" * has_scheduler
    return f"the checkpoint overrides the script: {values} ({options} {effect})"


def _changed_arguments(then: list[str], now: list[str]) -> str:
    old, new = _by_option(then), _by_option(now)
    changes = []
    for option in old | new:
        before, after = (shlex.join(each.get(option, ()))[:80] for each in (old, new))
        if option not in old or option not in new:
            fate = "new" if option in new else "gone"
            changes.append(" ".join(filter(None, [option, before, after, "is", fate])))
        elif old[option] != new[option]:
            changes.append(f"{option} {before or 'alone'} to {after or 'alone'}".lstrip())
    return listed(changes)


def _by_option(words: list[str]) -> dict[str, list[str]]:
    """Groups words by the option that they follow. Hydra's `lr=0.1` counts as an option.

    Words before the first option are under the empty name.
    """
    values: dict[str, list[str]] = {}
    option = ""
    for word in words:
        if named := re.fullmatch(r"(--?[A-Za-z][^=]*|[\w.+]+(?==))(?:=(.*))?", word, re.DOTALL):
            option = named[1]
            values.setdefault(option, []).extend(filter(None, [named[2]]))
        else:
            values.setdefault(option, []).append(word)
    return values
