"""The job-wide decisions. One member makes them at a time; `coordinator.py` is the way in."""
