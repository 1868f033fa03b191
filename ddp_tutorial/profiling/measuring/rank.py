"""The entry point of each process that the profiler starts."""

import atexit
import os
import re
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ddp_tutorial.instrumenting.processes import enter_process, shut_down
from ddp_tutorial.profiling.measuring.session import Session
from ddp_tutorial.profiling.plan import ProfileScratch

PACKAGE = Path(__file__).parents[2]
OWN_FILES = (str(PACKAGE / "profiling"), str(PACKAGE / "instrumenting"), "<frozen ", "<string>")
LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited"
)
LOST_PEER_DELAY = 10  # Seconds.


def run_rank(folder: Path, rank: int) -> NoReturn:
    code = 1
    try:
        scratch = ProfileScratch(folder)
        enter_process(scratch, rank)
        code = run_script(Session(scratch, is_launched_rank=True))
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(code)


def run_script(session: Session) -> int:
    local_rank = os.environ["LOCAL_RANK"]
    try:
        session.plan.run([arg.replace("${local_rank}", local_rank) for arg in session.plan.args])
    except SystemExit as error:
        if isinstance(error.code, int) and error.code:  # The supervisor shows the script's output.
            return error.code
        if error.code:
            session.fail(f"Rank {session.rank} exited:\n{error.code}")
            return 1
    except BaseException as error:
        if isinstance(error, RuntimeError) and LOST_PEER.search(str(error)):
            time.sleep(LOST_PEER_DELAY)  # The rank that failed first has the cause to report.
        session.fail(f"Rank {session.rank} crashed:\n{format_traceback(error)}")
        return 1
    session.finish_early()
    shut_down()
    return 0


def format_traceback(error: BaseException) -> str:
    """Leave out the profiler's own frames, unless the error came from one of them."""
    described = traceback.TracebackException.from_exception(error)
    *callers, last = described.stack
    callers = [frame for frame in callers if not frame.filename.startswith(OWN_FILES)]
    described.stack[:] = [*callers, last]
    return "".join(described.format()).rstrip()


def instrument_new_interpreter(folder: Path) -> None:
    """Instrument a Python that the script has started, which may be one of its ranks."""
    session = Session(ProfileScratch(folder), is_launched_rank=False)
    atexit.register(lambda: session.finish_early() if not hasattr(sys, "last_value") else None)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
