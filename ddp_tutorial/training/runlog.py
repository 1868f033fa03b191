"""The run log: one line of JSON per step."""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

from ddp_tutorial.files import write_text
from ddp_tutorial.training.loop import Epoch, summarise_epoch

LOG_FORMAT = 1


class RunLog:
    """Keeps the records as text, which takes a quarter of the memory that dicts would."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.path: Path | None = None

    def restore(self, text: str) -> None:
        self.lines = re.findall(".+\n", text)

    def text(self) -> str:
        return "".join(self.lines)

    def start_file(self, path: Path) -> None:
        """Rewrite the file from the snapshot's log, so that repeated steps appear only once."""
        write_text(path, self.text())
        self.path = path

    def append(self, records: list[dict[str, Any]]) -> None:
        lines = [json.dumps({"format": LOG_FORMAT, **record}) + "\n" for record in records]
        self.lines += lines
        if not self.path:
            return
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write("".join(lines))
        except OSError as error:
            # Training can go on: the snapshot holds the log too, and a failed save is an error.
            print(f"No longer writing {self.path}: {error.strerror}.", flush=True)
            self.path = None

    def records(self, last: int = 0) -> list[dict[str, Any]]:
        """Return the `last` records, or all of them by default."""
        return [read_record(line) for line in self.lines[-last:]]

    def last_epoch(self, steps: int) -> Epoch:
        records = self.records(last=steps)
        counts = [record.get("count", record["samples"]) for record in records]
        return summarise_epoch([record["loss"] for record in records], counts)


def read_record(line: str) -> dict[str, Any]:
    # Interning lets all records share their keys. JSON has no NaN, so null stands for it.
    items = json.loads(line).items()
    return {sys.intern(key): math.nan if value is None else value for key, value in items}
