"""Durable runs: an attempt, with its steps, waits, children and retries."""
