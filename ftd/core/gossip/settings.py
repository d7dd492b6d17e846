"""Gossip's timings, and how they grow with the pool."""

import math

from msgspec import Struct


class GossipSettings(Struct, frozen=True):
    probe_interval_s: float = 1.0
    probe_timeout_s: float = 0.5
    helpers: int = 3
    max_slowdown: int = 8
    # A probe on demand has a stalled job waiting on it, so local health does not stretch it.
    urgent_direct_s: float = 0.25
    urgent_indirect_s: float = 0.45

    gossip_interval_s: float = 0.2
    fan_out: int = 3
    retransmit_multiplier: int = 4

    suspicion_multiplier: int = 4
    suspicion_spread: int = 6
    confirmations: int = 2
    # A timer this late means that this host was not running.
    late_s: float = 0.25

    sync_interval_s: float = 30.0
    heal_interval_s: float = 2.0
    first_seed_retry_s: float = 0.25
    last_seed_retry_s: float = 5.0
    share_departed_s: float = 3600.0
    keep_departed_s: float = 86400.0

    def retransmits(self, hosts: int) -> int:
        return self.retransmit_multiplier * math.ceil(math.log10(hosts + 1))

    def shortest_suspicion_s(self, hosts: int) -> float:
        return self.suspicion_multiplier * max(1.0, math.log10(hosts)) * self.probe_interval_s

    def sync_spacing_s(self, hosts: int) -> float:
        """Tables grow with the pool, so spacing syncs alike keeps a host's bytes flat."""
        return self.sync_interval_s * max(1.0, hosts / 128)
