"""The stored form of values, files and random number generators: see docs/store.md."""
