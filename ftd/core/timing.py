"""A job's deadlines and intervals, in seconds. Each is measured on one host's monotonic clock."""

# A job has stalled when no step has finished for this long plus a share of a typical step.
STALL = 0.4
STALL_STEPS = 1.5

WATCH_AFTER = 2.0  # without a step, launchers begin to look for signs of work
INSPECT = 5.0  # for all hosts to send their stacks

PING_INTERVAL = 0.2
# How long a launcher may leave pings unanswered while the job stalls, if gossip suspects its
# host too, and if gossip does not.
SILENCE_SUSPECTED = 1.2
SILENCE = 4.0
# How long a host whose launcher answers may go without its daemon, once the job needs it.
MUTE = 10.0

REFRESH = 1.0  # reports and directives are repeated this often
STALE = 3 * REFRESH
POLL = 0.5
CALM_POLL = 10.0
PAUSE = 1.0  # a gap this long between two turns means that this host was not running

# A minority's wait outlasts the time that a majority may need to miss it and to post a claim.
CLAIM_WAIT = SILENCE
CLAIM_WAIT_REFUSED = 1.0  # refusals are seen at once by both sides
CLAIM_AFTER = 0.2  # a majority posts a claim only if its recovery takes this long
CLAIM_INTERVAL = 0.25
CLAIM_LEASE = 5.0

HEARTBEAT = 1.0
LEASE = 15.0
LEASE_REFUSED = 4.0  # every member's port is closed

JOIN_WINDOW = 2.0
WARM_UP = 120.0  # how long joiners wait for a host that is still importing
HOLD = 10.0
FLUSH = 600.0
STOP = 120.0

COOLDOWN = 2.0
BENCH_COOLDOWN = 10.0
EJECTION_COOLDOWN = 300.0  # after hangs or slowness, which only training can show to be over
CHECKUP_RETRY = 60.0
MAX_COOLDOWN = 600.0
FORGIVE = 3600.0

STORE_RETRY = 1.0
RESIGN = 15.0  # a coordinator that cannot use the store for this long lets the next member try
UPLOAD_ERRORS = 30.0  # an upload that has only failed for this long gives way to a newer snapshot
UPLOAD_RETRY = 2.0
