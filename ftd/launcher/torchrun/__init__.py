"""What scripts and tools expect of torchrun: its environment, logs and error files."""
