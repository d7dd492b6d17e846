"""The trio shell around the core."""
