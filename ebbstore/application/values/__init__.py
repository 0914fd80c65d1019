"""Sidecar values: staging, reading, searching, uploading and sweeping them, and their deadlines."""
