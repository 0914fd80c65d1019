"""What goes, and when: the tick, erasure, and the merging of pages."""
