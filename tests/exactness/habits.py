"""The ways in which people write training scripts, and a seeded choice among them.

The state's entries have names such as `net` and `sched`, which no warning could contain as prose.
"""

from dataclasses import dataclass, fields

EPOCHS, EPOCH_STEPS = 4, 6
STEPS = EPOCHS * EPOCH_STEPS
AVERAGING_PERIOD = 3  # of local SGD, in updates
GENERATORS = ("torch", "python", "numpy")

DDP = ("ddp", "ddp_bare")
LOCAL_SGD = ("local_hook", "local_no_sync")
STAGES = ("stages", "stages_own_keys", "stages_own_entries")
LEGACY_LOOPS = ("legacy_resume", "legacy_replay")
# Each is an entry of that name; see extras.py.
EXTRAS = ("board", "keeper", "tally", "late_tally", "diary", "own_tally", "ema", "trail")


@dataclass(frozen=True)
class Habits:
    wrapper: str = "ddp"  # or "by_hand", "fsdp", or one of those above
    optimizer: str = "adamw"  # "momentum"; with none, "in_place" or "through_data"
    holder: str = "plain"  # "forwarding" wraps the optimizer; "app" calls get_state_dict
    scaler: str = ""  # "disabled", "enabled", "skipping"
    scheduler: str = ""  # "step", "epoch", "plateau"
    loop: str = "steps"  # "epochs", or a legacy one
    window: int = 1  # steps to an update
    no_sync: bool = False
    zero_at_top: bool = False
    zero_in_place: bool = False
    micro_batches: bool = False
    batchnorm: bool = False
    adds_group: bool = False
    decays_by_hand: bool = False  # the learning rate, as each epoch starts
    extras: tuple[str, ...] = ()
    extras_at_top: bool = False
    bank: str = ""  # a tensor over 1 MiB: "equal", "differs", "differs_later"
    shared: tuple[str, ...] = GENERATORS  # generators seeded alike on all ranks
    paired: tuple[str, ...] = ()  # alike on ranks 0 and 1 only
    drawn: tuple[str, ...] = ()
    felt: tuple[str, ...] = ()  # those whose draws reach the loss
    epoch_draws: bool = False
    turn: int = 5  # the step at which whatever happens once happens
    snapshot_every: int | None = None
    rescue: bool | None = None

    def stream(self, generator, rank):
        """Ranks with the same number are seeded alike."""
        return 0 if generator in self.shared else rank // 2 if generator in self.paired else rank

    def __str__(self):
        chosen = ((f.name, getattr(self, f.name), f.default) for f in fields(self))
        return " ".join(_word(name, value) for name, value, default in chosen if value != default)


def _word(name, value):
    if isinstance(value, tuple):
        value = ",".join(value)
    return name if value is True else f"{name}={value}"


def pick(dice, **weights):
    return dice.choices(list(weights), list(weights.values()))[0]


def draw_habits(dice, resized):
    def chance(share):
        return dice.random() < share

    def some(names, share):
        return tuple(name for name in names if chance(share))

    family = pick(dice, ddp=9, by_hand=3, fsdp=3, stages=3, local=2)
    forms = {"ddp": ("ddp", *DDP), "stages": STAGES, "local": LOCAL_SGD}
    wrapper = dice.choice(forms.get(family, (family,)))
    optimizer = pick(dice, adamw=8, momentum=6, in_place=1, through_data=1)
    real = optimizer in ("adamw", "momentum")
    holder = pick(dice, plain=4, forwarding=1, app=family in ("ddp", "fsdp")) if real else "plain"
    scalers = ("disabled",) if family == "fsdp" else ("disabled", "enabled", "skipping")
    window = dice.choice((1, 1, 1, 2, 3, 4))  # 4 straddles epochs
    shared, drawn = some(GENERATORS, 0.5), some(GENERATORS, 0.5)
    separate = [name for name in GENERATORS if name not in shared]
    return Habits(
        wrapper=wrapper,
        optimizer=optimizer,
        holder=holder,
        scaler=dice.choice(scalers) if real and chance(0.35) else "",
        scheduler=dice.choice(("", "step", "epoch", "epoch", "plateau")) if real else "",
        loop=pick(dice, steps=4, epochs=4, legacy_resume=1, legacy_replay=1),
        window=window,
        no_sync=family == "ddp" and window > 1 and chance(0.5),
        zero_at_top=chance(0.4),
        zero_in_place=chance(0.25),
        micro_batches=chance(0.4),
        batchnorm=chance(0.2),
        adds_group=real and holder != "app" and chance(0.25),
        decays_by_hand=real and chance(0.25),
        # Most of these forbid a rescue, so many scripts have few.
        extras=some(EXTRAS, dice.choice((0.1, 0.4))),
        extras_at_top=chance(0.3),
        bank=dice.choice(("equal", "differs", "differs_later")) if chance(0.25) else "",
        shared=shared,
        paired=() if resized else some(separate, 0.2),
        drawn=drawn,
        felt=some(drawn, 0.5),
        epoch_draws=bool(drawn) and chance(0.3),
        turn=dice.randrange(2, 14),
        snapshot_every=dice.choice((None, 1, 2, 5, 1000)),
        rescue=False if chance(0.25) else None,
    )
