"""Starts, kills and reaps processes. Trainers are forked from a server that has imported torch."""
