"""The stored form of values, files and random number generators: see docs/format.md."""
