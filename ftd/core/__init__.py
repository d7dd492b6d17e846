"""Every decision that ftd makes: events and the time go in, and effects come out.

There is no I/O and no clock here, so the daemon and the simulator run the same code, and a test can
tell a story of faults in virtual time. Read `lifecycle.py` first, then `job/job.py` and
`coordinator/coordinator.py`.
"""
