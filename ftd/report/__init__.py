"""A job's history as one HTML page."""
