"""`ddp-tutorial run`: execute lessons without a browser, and build the book from the results."""

import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat
import psutil
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

from ddp_tutorial.course.book.building import build_book
from ddp_tutorial.course.book.executed import notebook_page_name, save_executed
from ddp_tutorial.course.lessons import own_course, packaged_course
from ddp_tutorial.course.notebooks import read_notebook
from ddp_tutorial.files import writable_folder
from ddp_tutorial.machine import usable_cores, usable_memory

CELL_TIMEOUT = 1200  # Seconds. Longer than launch's timeout, which gives a better report.
BYTES_PER_LESSON = 3_300_000_000  # The peak memory of the largest lesson.
CLEAR_LINE = "\r\x1b[K"


class CurrentPythonKernel(KernelSpecManager):
    """Use this interpreter. The user's "python3" kernel may belong to another environment."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python", display_name="Python 3")


def execute(
    notebook: nbformat.NotebookNode,
    folder: Path,
    on_cell: Callable[[int, AsyncKernelManager], None] = lambda number, kernel: None,
) -> str | None:
    """Execute the notebook in place, in `folder`. Return the error message, or None on success."""
    with tempfile.TemporaryDirectory() as sockets:
        # Use Unix sockets on Linux, so that concurrent kernels cannot pick the same TCP port.
        transport = {"transport": "ipc", "ip": f"{sockets}/k"} if sys.platform == "linux" else {}
        kernel = AsyncKernelManager(kernel_spec_manager=CurrentPythonKernel(), **transport)
        client = NotebookClient(
            notebook,
            km=kernel,
            timeout=CELL_TIMEOUT,
            startup_timeout=300,
            coalesce_streams=True,
            record_timing=False,
            on_cell_start=lambda cell_index, **_: on_cell(cell_index + 1, kernel),
        )
        try:
            client.execute(cwd=str(folder), cleanup_kc=True)
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            return re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    return None


def default_jobs() -> int:
    memory = min(usable_memory(), psutil.virtual_memory().available)
    return max(1, min(usable_cores(), memory // BYTES_PER_LESSON))


def measures_time(notebook: nbformat.NotebookNode) -> bool:
    return any("timed" in cell.metadata.get("tags", []) for cell in notebook.cells)


@dataclass(eq=False)
class Lesson:
    """A notebook to execute, with its progress and its result."""

    path: Path
    notebook: nbformat.NotebookNode
    cell: int = 0
    kernel: AsyncKernelManager | None = None
    is_cancelled: bool = False
    problem: str | None = None
    seconds: float = 0

    def run(self) -> None:
        start = time.monotonic()
        # A lesson writes to its working directory, which must not be inside the installed package.
        is_installed = own_course() is None and packaged_course() in self.path.parents
        folder = Path.cwd() if is_installed else self.path.parent
        try:
            self.problem = execute(self.notebook, folder, self.begin_cell)
        finally:
            self.kernel, self.seconds = None, time.monotonic() - start

    def begin_cell(self, number: int, kernel: AsyncKernelManager) -> None:
        self.cell, self.kernel = number, kernel
        if self.is_cancelled:
            raise DeadKernelError("The run was stopped.")

    def cancel(self) -> None:
        """Kill the kernel. The ranks and commands that it started exit with it."""
        self.is_cancelled = True
        if process := getattr(self.kernel and self.kernel.provisioner, "process", None):
            process.kill()


def show_progress(lessons: list[Lesson]) -> None:
    statuses = [
        f"{lesson.path.stem}: cell {lesson.cell} of {len(lesson.notebook.cells)}"
        for lesson in lessons
        if lesson.kernel
    ]
    line = " | ".join(statuses)[: shutil.get_terminal_size().columns - 1]
    print(f"{CLEAR_LINE}{line}", end="", flush=True)


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def run_concurrently(lessons: list[Lesson], jobs: int, on_finish: Callable[[Lesson], None]) -> None:
    with ThreadPoolExecutor(jobs) as threads, sigterm_as_interrupt():
        unfinished = {threads.submit(lesson.run): lesson for lesson in lessons}
        try:
            while unfinished:
                for ended in wait(unfinished, timeout=0.5, return_when=FIRST_COMPLETED).done:
                    ended.result()
                    on_finish(unfinished.pop(ended))
                if sys.stdout.isatty():
                    show_progress(lessons)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            for lesson in unfinished.values():
                lesson.cancel()


def run_lessons(paths: list[Path], build: Path, jobs: int = 1) -> bool:
    """Run every notebook, even after one fails, and build the book. Return True if all passed.

    Up to `jobs` notebooks run at once. Those with a cell tagged `timed` run last, one at a time.
    """
    lessons = [Lesson(path, read_notebook(path)) for path in paths]
    writable_folder(build)
    ended: list[Lesson] = []

    def publish(lesson: Lesson) -> None:
        ended.append(lesson)
        save_executed(lesson.notebook, lesson.path, build)
        outcome = "FAILED after" if lesson.problem else "passed in"
        line = f"[{len(ended)}/{len(lessons)}] {lesson.path.stem} {outcome} {lesson.seconds:.0f} s"
        print(CLEAR_LINE + line if sys.stdout.isatty() else line, flush=True)
        if lesson.problem:
            print(lesson.problem, file=sys.stderr)

    serial = [lesson for lesson in lessons if jobs == 1 or measures_time(lesson.notebook)]
    parallel = [lesson for lesson in lessons if lesson not in serial]
    concurrency = max(1, min(jobs, len(parallel)))
    noun = "notebook" if len(lessons) == 1 else "notebooks"
    print(f"Running {len(lessons)} {noun}, up to {concurrency} at a time.", flush=True)
    run_concurrently(parallel, jobs, publish)
    run_concurrently(serial, 1, publish)
    failed = [lesson.path.stem for lesson in lessons if lesson.problem]
    print("Building the book and the slides.", flush=True)
    with sigterm_as_interrupt():
        for warning in build_book(build):
            print(warning, file=sys.stderr)
    page = notebook_page_name(paths[0]) if len(paths) == 1 else "index"
    print(f"{len(lessons) - len(failed)} of {len(lessons)} ran. Read {build / page}.html")
    if failed:
        print(f"Failed: {', '.join(failed)}. `ddp-tutorial doctor` may say why.", file=sys.stderr)
    return not failed
