"""What happens around each step of a `Run`."""
