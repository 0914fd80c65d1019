"""Adding entries: units of work, batches, and the writer of a stream."""
