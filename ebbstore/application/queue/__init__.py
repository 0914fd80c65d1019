"""The queue: claiming, settling and aborting submissions, and recovering from dead workers."""
