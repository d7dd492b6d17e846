"""A standby's set-up: a member's collectives played back, and compiled modules warmed up."""
