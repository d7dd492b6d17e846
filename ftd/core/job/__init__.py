"""One host's part in one job. `job.py` is the way in, and `events.py` lists its input."""
