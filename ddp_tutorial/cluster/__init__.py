"""One description of a job, written out for each scheduler."""
