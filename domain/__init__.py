"""Aggregates, events, refs, policies and errors. No I/O, no SQL, no clock."""
