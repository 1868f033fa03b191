"""Training loops, evaluation, and the files that a run writes."""
