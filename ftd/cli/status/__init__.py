"""`ftd status`."""
