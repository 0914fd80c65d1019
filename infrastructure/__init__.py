"""Databases, the log, sidecars, the one write path and the background threads."""
