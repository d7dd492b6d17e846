"""Snapshot bytes: the shared memory that holds them, and their way to peers and the store."""
