"""A job's durable storage: the ledger and the checkpoints."""
