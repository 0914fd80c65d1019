"""Adapters for agent frameworks. Importing one does not load its framework."""
