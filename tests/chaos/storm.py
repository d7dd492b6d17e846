"""One job, from its start through waves of faults to the check of its weights."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ftd.core import timing
from tests.chaos import leaks
from tests.chaos.faults import KINDS, add_host
from tests.chaos.hosts import NAMES, PERSIST_EVERY, open_hosts

LARGEST_WAVE = 5
LEAK_PATIENCE_S = 60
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


def run_storm(folder, server, parallel, seed, faults, pace, say=print):
    with open_hosts(folder, server, pace) as hosts:
        storm = Storm(hosts, random.Random(f"{parallel} {seed}"), say)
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
    def __init__(self, hosts, dice, say):
        self.hosts, self.journal, self.say = hosts, hosts.journal, say
        self.struck = []  # (time, kind)
        self._dice = dice
        # Its launcher, daemon and fork server see the whole run, so that leaks add up.
        self._veteran = dice.choice(NAMES[:-1])
        self._deck = deal(random.Random(dice.random()))
        self._put_off = []
        self._undrains = 0

    def begin(self, parallel):
        arguments = ["--parallel", parallel, "--persist-every", PERSIST_EVERY]
        arguments += ["--inject", "time.sleep(0.05)", *self.hosts.pace.arguments]
        self.hosts.configure("--nnodes", f"2:{len(NAMES)}", arguments=arguments)
        self.hosts.start(*NAMES[:-1])
        self._await_everyone()
        self._await_progress(commits=0)
        self._at_first = leaks.largest(leaks.census(self.hosts))
        assert len({whose for whose, _ in self._at_first}) == 4, "the census misses a process"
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
                if under_way:
                    self._await_moment(dice)
                busy = {each for held, ending in under_way if not ending.done() for each in held}
                fit = {n for n in members if self.hosts.launchers.get(n) is launchers.get(n, 0)}
                if struck := self._strike(kind, dice, fit, busy):
                    held, fault = struck
                    under_way.append((held, threads.submit(next, fault, None)))
                elif kind not in retries:
                    self._put_off.append(kind)
        for _, ending in under_way:
            ending.result()
        self._await_progress(commits)
        self._check_leaks()
        self._check_tracebacks()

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

    def _strike(self, name, dice, members, busy):
        kind = KINDS[name]
        free = set(NAMES) - set(self.hosts.launchers) if kind.strike is add_host else members
        free = sorted(free - busy - ({self._veteran} if kind.fatal else set()))
        if len(free) < kind.victims or (kind.on_store and "store" in busy):
            return None
        victims = dice.sample(free, kind.victims)
        fault = kind.strike(self.hosts, dice, *victims)
        if next(fault, "missed") == "missed":
            return None
        self.struck.append((time.time(), name))
        self.say(f"{len(self.struck)}. {name} {' '.join(victims)}")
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

    def _check_leaks(self):
        deadline = time.monotonic() + LEAK_PATIENCE_S
        while found := leaks.excess(counts := leaks.census(self.hosts), self._at_first):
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
