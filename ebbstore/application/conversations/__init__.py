"""Changes to a whole conversation: its details, its lineage, rewinds and forks."""
