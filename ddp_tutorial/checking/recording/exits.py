"""Records how a process exits, or where it is blocked if it stops making progress."""

import linecache
import os
import re
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType

import torch

from ddp_tutorial.checking.events import ScriptEnded, Stalled
from ddp_tutorial.checking.recording.recorder import CHECKER, Recorder

POLL_SECONDS = 0.3
TORCH = os.path.dirname(torch.__file__)
BLOCKING_FILES = (
    *(f"{TORCH}/{part}/" for part in ("distributed", "autograd", "nn/parallel")),
    str(Path(__file__).with_name("rendezvous.py")),
)
HIDDEN_FRAMES = (*CHECKER, "<frozen ", f"{TORCH}/overrides.py")
HOOK_FILES = [
    Path(__file__).with_name(f"{name}.py")
    for name in ("tensor_summaries", "losses", "gpu_usage", "steps", "effects", "branches")
]
BLOCKING_LINE = re.compile(r"\.wait\(|store\.get\(")


def report_stalls(recorder: Recorder) -> None:
    """Start a thread that writes a Stalled event whenever the main thread stops advancing."""
    main_thread = threading.get_ident()

    def poll() -> None:
        last, reported = None, None
        while True:
            time.sleep(POLL_SECONDS)
            frame = sys._current_frames().get(main_thread)
            if frame is None:
                return
            now = id(frame), frame.f_lasti, tuple(vars(recorder.counts).values())
            if now == last and now != reported:
                recorder.write(Stalled(recorder.stack(frame), waits_for_peers(frame)))
                reported = now
            last = now
            del frame  # Otherwise this thread would keep the script's variables alive.

    threading.Thread(target=poll, daemon=True).start()


def waits_for_peers(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    line = linecache.getline(file, frame.f_lineno or 0)
    return file.startswith(BLOCKING_FILES) or bool(BLOCKING_LINE.search(line))


def record_exit(recorder: Recorder, error: BaseException | None) -> None:
    """Write a ScriptEnded event, with the checker's own frames removed from the traceback."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        recorder.write(ScriptEnded(time.time(), steps=recorder.counts.steps))
        return
    described = traceback.TracebackException.from_exception(error)
    in_checker = bool(described.stack) and Path(described.stack[-1].filename) in HOOK_FILES
    cause: traceback.TracebackException | None = described
    while cause:
        cause.stack[:] = [
            frame
            for frame in cause.stack
            if not frame.filename.startswith(HIDDEN_FRAMES) and "/runpy.py" not in frame.filename
        ]
        cause = cause.__cause__ or cause.__context__
    summary = "".join(described.format_exception_only()).strip()
    text = "".join(described.format()).rstrip()
    overlay = str(recorder.scratch.overlay)
    summary, text = summary.replace(overlay, ""), text.replace(overlay, "")
    recorder.write(ScriptEnded(time.time(), summary, text, in_checker))
