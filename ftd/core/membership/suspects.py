"""The evidence against hosts whose trainers fail while others' do not.

A host gets a strike each time that a failure begins on it. With enough strikes it is benched: it
sits out while the others train, if the job can do without it. If they then get further, it is
proven bad, and its later failures cost the script nothing. If they fail too, it is acquitted. The
evidence is in each generation's record, so it outlives any launcher.
"""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from ftd.core import timing
from ftd.core.timing import Pace
from ftd.protocol.records import Suspect

STRIKES_TO_BENCH = 3  # with progress between them
FORGET_S = 86400.0  # of training without a failure, and the longest wait
MAX_SUSPECTS = 256
# Nothing tells when a script without hooks has started, so its restart is taken to be long.
UNSEEN_RESTART_S = 300.0

BENCHED_NOTE = (
    "cooling down, as failures kept beginning on this host; it returns once the others have "
    "trained for a while, or on `ftd undrain`"
)

Suspects = tuple[Suspect, ...]


def wait_s(suspect: Suspect, pace: Pace) -> float:
    """Returns how long the others must train before a benched host returns."""
    known = pace if pace.restart_s else Pace(restart_s=UNSEEN_RESTART_S)
    first = known.cooldown(timing.BENCH_COOLDOWN_S)
    return min(first * 2.0 ** min(suspect.benchings - 1, 32), FORGET_S)


def benched(suspects: Iterable[Suspect]) -> list[str]:
    """Returns the benched hosts, the most suspect first. Of equals, the one that failed last."""
    out = [suspect for suspect in suspects if suspect.benched]
    return [suspect.host for suspect in sorted(out, key=lambda s: s.strikes)][::-1]


def after_training(
    suspects: Suspects, members: Collection[str], trained_s: float, progressed: bool, pace: Pace
) -> Suspects:
    """Returns the evidence as it stands once the members have trained for `trained_s`."""
    after = []
    for suspect in suspects:
        served_s = suspect.served_s + trained_s
        is_out = suspect.benched and suspect.host not in members
        waits = suspect.benched and (served_s < wait_s(suspect, pace) or not progressed)
        if served_s < FORGET_S + (wait_s(suspect, pace) if suspect.benchings else 0):
            after.append(
                replace(
                    suspect,
                    served_s=served_s,
                    benched=waits,
                    fresh=0 if progressed else suspect.fresh,
                    proven=suspect.proven or (is_out and progressed),
                )
            )
    return tuple(after)


def strike(
    suspects: Suspects, hosts: Sequence[str], members: Collection[str], enough: int
) -> Suspects:
    """Gives each of the hosts a strike.

    A host is benched once it has `enough` more than the member with the fewest.
    """
    known = {suspect.host: suspect for suspect in suspects}
    others = [name for name in members if name not in hosts]
    fewest = min((known[name].strikes if name in known else 0 for name in others), default=0)
    for host in hosts:
        old = known.pop(host, Suspect(host))
        out = old.proven or old.strikes + 1 - (fewest if enough > 1 else 0) >= enough
        known[host] = replace(
            old,
            strikes=old.strikes + 1,
            fresh=old.fresh + 1,
            served_s=0,
            benched=out,
            benchings=old.benchings + (out and not old.benched),
        )
    return tuple(known.values())[-MAX_SUSPECTS:]


def acquit(suspects: Suspects) -> Suspects:
    """Takes back the latest strikes, since the job has failed without those hosts too."""
    after = [
        suspect
        if suspect.proven
        else Suspect(suspect.host, suspect.strikes - suspect.fresh, served_s=suspect.served_s)
        for suspect in suspects
    ]
    return tuple(suspect for suspect in after if suspect.strikes)
