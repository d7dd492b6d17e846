"""One job, from its start through waves of faults to the check of its weights."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from ftd.core import timing
from tests.chaos import leaks, moments
from tests.chaos.faults import KINDS, add_host
from tests.chaos.hosts import NAMES, PERSIST_EVERY, open_hosts
from tests.chaos.paths import Paths, count_paths

LARGEST_WAVE = 5
LEAK_PATIENCE_S = 60
DAWDLE_S = 0.3
LEAST_IN_PLACE = 1 / 3  # of the recoveries; too few hosts, or a fault in a restart, forces one
UNDRAIN_AFTER_S = 20  # a host's first waits run out by themselves; later ones take minutes


@dataclass
class Outcome:
    faults: Counter
    in_recovery: int
    generations: int
    late: int
    undrains: int
    steps: int
    weight_error: float
    held_at_first: Counter
    held_at_last: Counter
    aimed: Counter  # faults by the moment of a recovery in place that they fell in
    paths: Paths | None


def run_storm(folder, server, parallel, seed, faults, pace, say=print, in_place=False):
    with open_hosts(folder, server, pace) as hosts:
        storm = Storm(hosts, random.Random(f"{parallel} {seed}"), say, in_place)
        storm.begin(parallel)
        while len(storm.struck) < faults:
            storm.wave(faults - len(storm.struck))
        return storm.end()


def deal(dice):
    """Each kind once, so that a short run has many. Then fewer of those that start a host."""
    deck = list(KINDS)
    later = deck + 2 * [name for name, kind in KINDS.items() if not kind.starts_host]
    while True:
        yield from dice.sample(deck, len(deck))
        deck = later


class Storm:
    def __init__(self, hosts, dice, say, in_place):
        self.hosts, self.journal, self.say = hosts, hosts.journal, say
        self.struck = []  # (time, kind)
        self._dice, self._in_place = dice, in_place
        self._aimed = Counter(dict.fromkeys(moments.MOMENTS, 0) if in_place else ())
        # Its launcher, daemon and fork server see the whole run, so that leaks add up.
        self._veteran = dice.choice(NAMES[:-1])
        self._deck = deal(random.Random(dice.random()))
        self._put_off = []
        self._undrains = 0

    def begin(self, parallel):
        arguments = ["--parallel", parallel, "--persist-every", PERSIST_EVERY]
        arguments += ["--inject", "time.sleep(0.05)", *self.hosts.pace.arguments]
        options = ["--nnodes", f"2:{len(NAMES)}"]
        if self._in_place:
            options.append("--in-place")
            arguments += ["--clocked", "--dawdle", DAWDLE_S]
        self.hosts.configure(*options, arguments=arguments)
        self.hosts.start(*NAMES[:-1])
        self._await_everyone()
        self._await_progress(commits=0)
        self._at_first = leaks.largest(self._census())
        counted = {whose for whose, _ in self._at_first}
        assert len(counted) == 4 + self._in_place, "the census misses a process"
        if self.hosts.pace.late:  # so that even a short run has a fault at such a boundary
            self._await(lambda: self.hosts.events("late"), "a rank to be late")

    def wave(self, most):
        """Overlapping faults. Once all have ended, the job has to go on by itself."""
        commits, members = len(self.hosts.records("committed")), self.journal.read().members
        size = min(most, self._dice.randint(2, LARGEST_WAVE))
        retries, self._put_off = self._put_off[:size], self._put_off[size:]
        kinds = [*retries, *itertools.islice(self._deck, size - len(retries))]
        launchers, under_way = dict(self.hosts.launchers), []
        with ThreadPoolExecutor(size) as threads:
            for kind in kinds:
                dice = random.Random(self._dice.random())
                with self._moment(KINDS[kind], dice, is_first=not under_way) as (moment, aim):
                    busy = {each for held, end in under_way if not end.done() for each in held}
                    fit = {n for n in members if self.hosts.launchers.get(n) is launchers.get(n, 0)}
                    struck = self._strike(kind, dice, fit, busy, moment, aim)
                if struck:
                    held, fault = struck
                    under_way.append((held, threads.submit(next, fault, None)))
                elif kind not in retries:
                    self._put_off.append(kind)
        for _, ending in under_way:
            ending.result()
        self._await_progress(commits)
        self._check_leaks()
        self._check_tracebacks()

    @contextmanager
    def _moment(self, kind, dice, is_first):
        """Yields when to strike, with the moment's name if it has one, and the likely victims."""
        if self._in_place and kind.is_sudden and not is_first and dice.random() < 0.8:
            rarest = sorted(self._aimed, key=self._aimed.get)[:2]
            with moments.first_of(self.hosts, rarest) as moment:
                yield moment
            return
        if not is_first:
            self._await_moment(dice)
        yield None, {self.journal.read().first_rank} if self._in_place else set()

    def _await_moment(self, dice):
        """Soon after the last fault, or as the next generation's trainers start or set up."""
        if dice.random() < 0.4:
            known, deadline = len(self.journal.read().started), time.monotonic() + 3
            while len(self.journal.read().started) == known and time.monotonic() < deadline:
                time.sleep(0.02)
            time.sleep(
                dice.uniform(0, 0.2) + dice.choice([0, dice.uniform(0, self.hosts.pace.setup)])
            )
        else:
            time.sleep(dice.uniform(0, 1.5))

    def _strike(self, name, dice, members, busy, moment, aim):
        kind = KINDS[name]
        if moment:  # a standby or a joiner is no member yet
            members |= aim & set(self.hosts.launchers)
        free = set(NAMES) - set(self.hosts.launchers) if kind.strike is add_host else members
        free = sorted(free - busy - ({self._veteran} if kind.fatal else set()))
        if len(free) < kind.victims or (kind.on_store and "store" in busy):
            return None
        victims = dice.sample(free, kind.victims)
        aim = sorted(aim.intersection(free).difference(victims))
        if victims and aim and dice.random() < 0.4:
            victims[0] = dice.choice(aim)
        fault = kind.strike(self.hosts, dice, *victims)
        if next(fault, "missed") == "missed":
            return None
        self.struck.append((time.time(), name))
        self._aimed.update([moment] if moment else [])
        self.say(" ".join([f"{len(self.struck)}.", name, *victims, moment or ""]).rstrip())
        return {*victims, *(["store"] if kind.on_store else [])}, fault

    def _await(self, condition, what, **options):
        def holds():
            for name, launcher in self.hosts.launchers.items():
                assert launcher.poll() is None, f"{name} has exited{self.hosts.logs()}"
            self.journal.read()
            return condition()

        self.hosts.wait(holds, what, **options)

    def _await_progress(self, commits):
        goal = self.journal.read().furthest + 3
        self._await(lambda: self.journal.furthest >= goal, "the job to get further than ever")
        self._await(lambda: len(self.hosts.records("committed")) > commits, "a commit", poll_s=0.5)
        last, members = self.journal.last, " ".join(sorted(self.journal.members))
        self.say(f"generation {last['generation']} is at step {last['step']} on {members}")

    def _await_everyone(self):
        """Each has to return by itself, unless it sits out for its failures."""
        hosts, goal = self.hosts, self.journal.read().furthest + 3
        undrain_at, undrained = time.monotonic() + UNDRAIN_AFTER_S, set()
        patience = timing.MAX_COOLDOWN_S + 60 + hosts.pace.slack_s

        def all_train():
            absent = set(hosts.launchers) - self.journal.members
            if time.monotonic() > undrain_at:
                for name in filter(hosts.sits_out, absent - undrained):
                    self.say(f"{name} still sits out, and is undrained")
                    hosts.ftd("undrain", name, via=name)
                    undrained.add(name)
            return not absent and self.journal.furthest > goal

        self._await(all_train, "every host to train", patience=patience)
        self._undrains += len(undrained)

    def _census(self):
        return leaks.census(self.hosts, trainers=self._in_place)

    def _check_leaks(self):
        deadline = time.monotonic() + LEAK_PATIENCE_S
        while found := leaks.excess(counts := self._census(), self._at_first):
            assert time.monotonic() < deadline, "; ".join(found) + self.hosts.logs()
            self.say(f"waiting, as {found[0]}")
            time.sleep(1)
        return leaks.largest(counts)

    def _check_tracebacks(self):
        """Any is a bug, but a blameless collective's."""
        hosts = self.hosts
        logs = "".join(log.read_text() for log in hosts.folder.glob("*.log"))
        causes = [cause for each in hosts.records("generation") for cause in each["causes"]]
        recorded = "".join(c.get("traceback", "") for c in causes if c["kind"] == "collective")
        assert logs.count("Traceback") <= recorded.count("Traceback"), f"a traceback{hosts.logs()}"

    def _check_alarms(self):
        """No fault of a storm changes a replica."""
        records = [*self.hosts.records("generation"), *self.hosts.records("noticed")]
        kinds = {cause["kind"] for record in records for cause in record["causes"]}
        assert not kinds & {"diverged", "corrupted", "drift"}, f"a false alarm{self.hosts.logs()}"

    def _check_paths(self):
        paths = count_paths(self.hosts.records("generation"), self.hosts.events("restored"))
        assert paths.in_place >= max(1, LEAST_IN_PLACE * paths.taken.total()), (
            f"too few recoveries were in place: {paths}{self.hosts.logs()}"
        )
        return paths

    def end(self):
        hosts = self.hosts
        self._await_everyone()
        at_last = self._check_leaks()
        final = hosts.finish()
        left = [process for name in NAMES for process in hosts.network.processes(name)]
        assert not left, f"{left} outlived the job{hosts.logs()}"
        hosts.env.update(hosts.server.env)
        hosts.ftd("checkpoint", "verify", hosts.job)
        self._check_tracebacks()
        self._check_alarms()
        return Outcome(
            faults=Counter(kind for _, kind in self.struck),
            in_recovery=count_in_recovery([at for at, _ in self.struck], self.journal.read()),
            generations=len(hosts.records("generation")),
            late=len(hosts.events("late")),
            undrains=self._undrains,
            steps=final["steps"],
            weight_error=final["weight_error"],
            held_at_first=self._at_first,
            held_at_last=at_last,
            aimed=self._aimed,
            paths=self._check_paths() if self._in_place else None,
        )


def count_in_recovery(times, journal):
    """Faults between one generation's last step and the next one's first.

    The first in each gap may be its cause, so it counts only if new trainers had started by then.
    """
    count = 0
    for (_, began), (ended, _) in itertools.pairwise(sorted(journal.spans.values())):
        if inside := [at for at in times if began < at < ended]:
            restarted = any(began < at < inside[0] for at in journal.started.values())
            count += len(inside) - (not restarted)
    return count
