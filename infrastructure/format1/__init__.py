"""Carries the tables of format 1 over to the present ones. Format 2 has those already."""
