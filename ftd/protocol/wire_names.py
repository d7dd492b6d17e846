"""Fields whose name in the code differs from their name in messages and ledger records.

The encoded names are a released format and never change. A struct with one of these fields passes
the table to msgspec as `rename=`.
"""

WIRE_NAMES = {
    "barrier": "halt",
    "barrier_at": "halt_at",
    "barrier_id": "halt_id",
    "cooldown_cleared": "pardoned",
    "detector_state": "vigil",
    "durations": "spells",
    "health": "unfit",
    "health_check": "checkup",
    "known_differences": "sameness",
    "permanent": "hopeless",
    "request": "errand",
    "restart_counts": "tally",
    "retention": "keep",
    "stall_samples": "sightings",
    "uploading": "saving",
}
