"""What several commands share: argument types, output, and reaching a daemon or a job's store."""
