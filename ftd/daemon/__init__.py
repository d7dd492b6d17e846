"""The daemon: the I/O around `ftd.core`, one process for each host.

Start at `server`, which accepts connections and owns the other parts. A `session` drives one job,
`pool` and `gossip_hub` gossip, `health` probes the hardware, `drains` keeps the drain table, and
`incidents`, `metrics` and `exporter` report. `process` handles signals and the socket file.
"""
