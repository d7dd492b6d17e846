"""Finds or creates the job in its store, and refuses a folder that is not safe to go on from."""
