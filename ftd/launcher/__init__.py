"""The process that `ftd run` starts. It does all of a job's I/O on this host, as the user.

The launcher makes no policy. It sends `HostFacts` to its daemon, gets `Orders` back, and makes the
host match them. Start reading at `launch`, then `context` and `trainers.attempt`.
"""
