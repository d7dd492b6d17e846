"""Measurements for finding stragglers and hangs. None of them may raise into training."""
