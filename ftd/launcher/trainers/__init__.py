"""Runs each generation's trainers on this host: start, restore, snapshots, rescue and stop."""
