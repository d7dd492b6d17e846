"""A job's deadlines and intervals, in seconds. Each is measured on one host's monotonic clock.

The constants suit what ftd, the network and the store take. Whatever waits for the script goes
through `Pace`, where a constant is only the least that it waits.
"""

from typing import NamedTuple

# Between hosts. Launchers and daemons answer at their own pace, whatever the trainers are doing.

PING_INTERVAL = 0.2
# How long a launcher may leave pings unanswered while the job stalls, if gossip suspects its
# host too, and if gossip does not.
SILENCE_SUSPECTED = 1.2
SILENCE = 4.0
# How long a host whose launcher answers may go without its daemon, once the job needs it.
MUTE = 10.0

REFRESH = 1.0  # reports and directives are repeated this often
STALE = 3 * REFRESH
PAUSE = 1.0  # a gap this long between two turns means that this host was not running
WATCH_AFTER = 2.0  # without a step, launchers begin to look for signs of work
INSPECT = 5.0  # for all hosts to send their stacks
WARM_UP = 120.0  # how long joiners wait for a host that is still importing torch
CHECKUP_RETRY = 60.0

# With the store

POLL = 0.5
CALM_POLL = 10.0

# A minority's wait outlasts the time that a majority may need to miss it and to post a claim.
CLAIM_WAIT = SILENCE
CLAIM_WAIT_REFUSED = 1.0  # refusals are seen at once by both sides
CLAIM_AFTER = 0.2  # a majority posts a claim only if its recovery takes this long
CLAIM_INTERVAL = 0.25
CLAIM_LEASE = 5.0

HEARTBEAT = 1.0
LEASE = 15.0
LEASE_REFUSED = 4.0  # every member's port is closed

STORE_RETRY = 1.0
RESIGN = 15.0  # a coordinator that cannot use the store for this long lets the next member try
UPLOAD_ERRORS = 30.0  # an upload that has only failed for this long gives way to a newer snapshot
UPLOAD_RETRY = 2.0

# The least of each wait that follows the job

STALL = 0.4
STALL_STEPS = 1.5
QUIET_STEP = 10.0
JOIN_WINDOW = 2.0
HOLD = 10.0
FLUSH = 600.0
STOP = 120.0
HURRIED_RESCUE = 1.0
HAND_OVER = 30.0
OVERDUE = 10.0

COOLDOWN = 2.0
BENCH_COOLDOWN = 10.0
EJECTION_COOLDOWN = 300.0  # after hangs or slowness, which only training can show to be over
MAX_COOLDOWN = 600.0
FORGIVE = 3600.0

MARGIN = 3  # over what was measured
QUIET_STEPS = 10
# A host that returns and fails again costs two restarts, which the others are to earn first.
RESTARTS_A_WAIT = 4


class Pace(NamedTuple):
    """What the job has measured of itself, each 0 until it has, and the waits that follow."""

    step_s: float = 0
    longest_s: float = 0  # of any stage of the script that has ended
    snapshot_s: float = 0
    exit_s: float = 0  # from the order to stop until all trainers were gone
    restart_s: float = 0  # from that order until the next generation's first step had finished

    @property
    def quiet_step(self) -> float:
        """A wrong verdict costs a restart, so a step without a sign of work gets as long."""
        return max(QUIET_STEP, QUIET_STEPS * self.step_s, self.restart_s)

    @property
    def join_window(self) -> float:
        """Hosts that arrive this close together join in one resize."""
        return max(JOIN_WINDOW, self.restart_s / 10)

    @property
    def hold(self) -> float:
        """For every rank to answer a halt. One may keep the GIL for all of a step."""
        return max(HOLD, MARGIN * self.step_s)

    @property
    def flush(self) -> float:
        """For start-up to end and for every rank to reach a boundary."""
        return FLUSH + MARGIN * max(self.step_s, self.longest_s, self.restart_s)

    def rescue(self, at_stake_s: float) -> float:
        """For a survivor to finish its step. Giving up means doing `at_stake_s` of work again."""
        return max(QUIET_STEP, MARGIN * self.step_s, min(at_stake_s, self.flush))

    def holder(self, at_stake_s: float, resumed: bool) -> float:
        """For a silent member that alone holds the newest state, or has yet to hand it over."""
        return max(0 if resumed else HAND_OVER, min(at_stake_s, self.flush))

    def stop(self, rescue_s: float) -> float:
        """For a host's trainers to be gone, after which it counts as lost."""
        return STOP + rescue_s + 10 * self.snapshot_s + MARGIN * self.exit_s

    def overdue(self, interval_s: float) -> float:
        """From a checkpoint's falling due until it is overdue."""
        return max(OVERDUE, interval_s / 2) + MARGIN * (self.step_s + self.snapshot_s)

    def cooldown(self, least: float) -> float:
        """The first wait of a host that was put out."""
        return max(least, RESTARTS_A_WAIT * self.restart_s)
