"""The entry point of each process that the checker starts."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ddp_tutorial.checking.launchers import arguments_for
from ddp_tutorial.checking.plan import ScratchDir
from ddp_tutorial.checking.recording.compatibility import exit_if_incompatible
from ddp_tutorial.instrumenting.processes import enter_process, shut_down


def run_rank(folder: Path, process_index: int) -> NoReturn:
    """Run the script. Standard input is a pipe from the checker; the process exits if it closes."""
    scratch = ScratchDir(folder)
    plan, code = scratch.plan(), 1
    enter_process(scratch, process_index)
    with exit_if_incompatible(scratch):  # The hooks import names that are private to torch.
        from ddp_tutorial.checking.recording.install import Instrumentation

        instrumentation = Instrumentation(scratch)
    instrumentation.start_stall_detector()
    try:
        try:
            plan.run(arguments_for(plan, process_index))
        except SystemExit as error:
            if error.code:
                raise
        shut_down()
    except BaseException as error:
        instrumentation.finish(error)
    else:
        instrumentation.finish()
        code = 0
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(code)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
