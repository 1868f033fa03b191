"""Read a notebook with nbformat. This is not in `lessons`, because nbformat is slow to import."""

from pathlib import Path

import nbformat

from ddp_tutorial.course.lessons import read_cells, read_notebook_text
from ddp_tutorial.errors import UsageError


def read_notebook(path: Path) -> nbformat.NotebookNode:
    read_cells(path)  # Raises UsageError for a file that is unreadable or truncated.
    try:
        return nbformat.reads(read_notebook_text(path), as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise UsageError(
            f"{path} is not a valid notebook ({error}). Save it from Jupyter."
        ) from None
