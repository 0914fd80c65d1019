"""A store as people read it: the figures, the wording, and one page of HTML."""
