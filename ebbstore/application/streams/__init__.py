"""Streams: ending and expiring them, and reading their chunks."""
