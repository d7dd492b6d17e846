"""Helpers that know of tensors only: shards, checksums, memory and signs of change."""
