"""Saving the last finished step after a failure, although no snapshot was taken there."""
