"""Health policy: readings and time in, verdicts with their evidence out."""
