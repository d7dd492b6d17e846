"""How the daemons of a pool learn which hosts are alive: SWIM with Lifeguard, as pure code.

SWIM detects failures by probes (`probes`), suspects a host before it declares it dead
(`membership`), and piggybacks news on its packets (`outbox`). As in HashiCorp's memberlist, whole
tables are exchanged to repair what gossip missed (`syncs`). Lifeguard adds three rules so that a
slow host does not accuse healthy ones: local health, suspicion timeouts that shrink with
confirmations, and the buddy system.

`node.Node` is the entry point, and `events` has its inputs and outputs.
"""
