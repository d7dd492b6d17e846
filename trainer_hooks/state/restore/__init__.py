"""Loading a snapshot into a script that may have changed, at any world size."""
