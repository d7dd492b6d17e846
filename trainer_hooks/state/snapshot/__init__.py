"""Taking a snapshot: which file each tensor goes to, and copying it into a buffer."""
