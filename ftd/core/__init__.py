"""Decisions: events and time in, effects out. No I/O and no clock."""
