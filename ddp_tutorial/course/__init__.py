"""Finding, running and exporting lessons."""
