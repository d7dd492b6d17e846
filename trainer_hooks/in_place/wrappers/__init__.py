"""Makes what torch has built on the process groups follow them to other ranks."""
