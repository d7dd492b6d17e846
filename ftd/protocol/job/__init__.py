"""Messages about a running job, with one module for each link.

    trainer --progress.py-- daemon --launcher.py-- launcher --peers.py-- other hosts

Each message is a whole state rather than a change, so that a lost or repeated one does no harm.
Hosts may run different releases, so a new field needs a default, and a renamed field or class
keeps its old name on the wire, through `ftd.protocol.wire_names` or `tag=`.
"""
