"""The trainer's connections to its launcher and to its host's daemon."""
