"""The temporary folder that receives whatever an instrumented script writes."""

from dataclasses import dataclass
from pathlib import Path

# This variable holds the folder's path, so that the script's child processes can find it.
SCRATCH_VARIABLE = "DDP_TUTORIAL_SCRATCH"


@dataclass(frozen=True)
class Scratch:
    root: Path

    @property
    def overlay(self) -> Path:
        """A write to /a/b is redirected to overlay/a/b."""
        return self.root / "overlay"

    @property
    def deleted(self) -> Path:
        """Marker files for the paths that the script has deleted."""
        return self.root / "deleted"

    @property
    def temp(self) -> Path:
        return self.root / "tmp"

    @property
    def landlock_marker(self) -> Path:
        """This file exists if Landlock confines the script's processes."""
        return self.root / "landlock"

    def settings(self, index: int) -> Path:
        """The environment, working folder and `sys.path` of one of the script's processes."""
        return self.root / f"{index}.settings"

    def make_folders(self) -> None:
        for folder in self.overlay, self.deleted, self.temp:
            folder.mkdir(exist_ok=True)
