"""Runs the script. A rule that compares several runs calls `record_run` for the later ones."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ddp_tutorial.checking.job import CheckedJob
from ddp_tutorial.checking.plan import Plan, ScratchDir
from ddp_tutorial.checking.run import Run


@contextmanager
def record_run(plan: Plan) -> Iterator[Run]:
    """Run the script once. The files that it wrote are available until the `with` block ends."""
    with tempfile.TemporaryDirectory(prefix="ddp-check-", ignore_cleanup_errors=True) as name:
        scratch = ScratchDir(Path(name).resolve())
        scratch.prepare(plan)
        job = CheckedJob(plan, scratch)
        stop_reason = job.run()
        codes = [code for code, _ in job.exits.values()]
        yield Run(plan, scratch, job.logs, stop_reason, codes, list(job.output_tail))
