"""Start ranks (`launch`) and commands (`run`, `Job`) from a notebook cell."""
