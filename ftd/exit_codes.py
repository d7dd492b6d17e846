"""What `ftd` exits with."""

FINISHED = 0
FAILED = 1
USAGE = 2
DISMISSED = 3  # by `ftd stop`: the state is safe, but nobody wants the job requeued
STOPPED = 75  # EX_TEMPFAIL: the state is safe, and running the same command again continues
INTERRUPTED = 130
PIPE_CLOSED = 141  # what a shell reports for SIGPIPE
