"""A deterministic simulator: the production core on a virtual network, store and clock.

The daemon's decisions and the ledger's reads and writes are the real code. The launcher and the
trainers are models. A module imports only from those that follow it here:

    __main__, coverage, mutations           the command line
    storm, storm_invariants, faults, jobs   a random job, and random faults, from one seed
    cluster, invariants                     what a test drives, and the checks of a whole run
    host, store_client                      the launcher
    trainers, world, buffers                a host's ranks, their process group, their snapshots
    machine, daemon                         what the parts of a host share, and its daemon
    environment, script, store, gossip      what all hosts share
    network, clock, violation               messages, time, and the error of a failed check

A run's fingerprint covers the number of events and every random draw, so reordering either
changes what each seed does.
"""
