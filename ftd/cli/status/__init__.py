"""`ftd status`: the command, and its tables of hosts and jobs."""
