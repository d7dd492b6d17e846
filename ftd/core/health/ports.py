"""Judges InfiniBand ports. One that has never been up is taken to have no cable."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ftd.core.health.findings import HOST, CounterWindow, Finding, Nature
from ftd.core.health.readings import PortReading
from ftd.core.health.rules import Rules
from ftd.text import duration

ACTIVE = "ACTIVE"


class PortWatch:
    """Turns the ports' readings into findings, each against the best rate that it has had."""

    def __init__(self, best_rates: dict[str, float]) -> None:
        self.best_rates = best_rates  # of each port that has been up in this boot
        self._counters: defaultdict[tuple[str, str], CounterWindow] = defaultdict(CounterWindow)

    def judge(self, ports: Sequence[PortReading], rules: Rules, now: float) -> list[Finding]:
        seen = {port.name: port for port in ports}
        for port in ports:
            if port.state == ACTIVE:
                best = self.best_rates.get(port.name, 0)
                self.best_rates[port.name] = max(best, port.gbit_s or 0)
        return [
            Finding(f"{check} {name}", HOST, rules.level(check), nature, f"port {name} {what}", why)
            for name in rules.expected_ports or self.best_rates
            for check, nature, what, why in self._problems(
                seen.get(name) or PortReading(name, "missing"), rules, now
            )
        ]

    def _problems(
        self, port: PortReading, rules: Rules, now: float
    ) -> Iterator[tuple[str, Nature, str, str]]:
        if port.state != ACTIVE:
            yield "port_down", "passing", "is down", f"its InfiniBand state is {port.state}"
        elif port.gbit_s and port.gbit_s < (best := self.best_rates[port.name]):
            yield "port_rate", "passing", f"runs at {port.gbit_s:g} of {best:g} Gb/s", ""
        for check, count, limit, what, unit in (
            ("port_flapping", port.times_down, rules.port_flaps, "keeps going down", "times"),
            ("port_errors", port.errors, rules.port_errors, "has many errors", "errors"),
        ):
            if (
                rise := self._counters[port.name, check].rise_within(rules.window, count, now)
            ) >= limit:
                yield check, "state", what, f"{rise} {unit} in {duration(rules.window)}"
