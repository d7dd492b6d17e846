"""Judges a running job: hangs, stragglers, failed ranks, corrupt replicas and late checkpoints."""
