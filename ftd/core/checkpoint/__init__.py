"""Snapshots and checkpoints: when to take one, which are complete, and which to restore."""
