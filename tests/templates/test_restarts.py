"""torchrun --max-restarts resumes train_resumable.py after a rank has died."""

import runpy

import pytest
import torch

from ddp_tutorial import launch, process_group
from ddp_tutorial.launching.shell import run
from support import torchrun
from support.resuming import (
    AUGMENTED_DATA,
    EPOCHS,
    assert_equals_uninterrupted_run,
    resume_positions,
    write_script,
)
from support.templates import RESUMABLE, TEMPLATES, kill_rank_1_once, two_restarting_nodes


@pytest.mark.slow
def test_ranks_reconnect_after_a_crash_at_start_up_and_after_one_in_training():
    # One rank starts late, so that its peer could read its address from the previous attempt.
    at_start = """
attempt, rank = (int(os.environ[name]) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
time.sleep(2 * (rank == (attempt + 1) % 2))
if (attempt, rank) == (0, 1):
    os._exit(9)
"""
    kill = "if (attempt, step, rank) == (1, 5, 0): os.kill(os.getpid(), 9)"
    script = write_script(after_step=kill, data=AUGMENTED_DATA + at_start)
    output = torchrun(2, "--max-restarts=2", script, *EPOCHS, "--out", "out", timeout=200)
    assert output.count("Rank 0 of 2") == 2
    assert_equals_uninterrupted_run()


@pytest.mark.slow
def test_each_kill_costs_one_restart_even_if_a_rank_restarts_late():
    rank_0_is_late = "time.sleep(1.5 * (os.environ['RANK'] == '0'))\n"
    kill = "if step == 11 and attempt < 2 and rank == attempt: os.kill(os.getpid(), 9)"
    script = write_script(after_step=kill, data=AUGMENTED_DATA + rank_0_is_late)
    flags = (*EPOCHS, "--save-every", 7, "--out", "out")
    output = torchrun(2, "--max-restarts=2", script, *flags, timeout=300)
    assert resume_positions(output) == [(0, 7), (1, 0)]
    assert_equals_uninterrupted_run()


@pytest.mark.slow
def test_two_nodes_restart_although_their_restart_counts_differ():
    script = write_script(after_step=kill_rank_1_once(after=21))
    agents = two_restarting_nodes(script, *EPOCHS, "--out", "out")
    assert "at epoch 1, step 0" in run(*agents, timeout=300)
    assert_equals_uninterrupted_run()


def test_nccls_abort_flag_from_an_earlier_attempt_is_deleted_from_the_store():
    """On GPUs that key would stop a restarted job, as `tests/test_gpu_templates.py` shows."""

    def flag_survives(join):
        store, _, _ = next(torch.distributed.rendezvous("env://"))
        store.set("exception_dump", "0")
        join()
        return store.check(["exception_dump"])

    def join_as_the_template_does():
        runpy.run_path(str(TEMPLATES / RESUMABLE))["init_distributed"](torch.device("cpu"))

    def join_as_the_helper_does():
        with process_group():
            pass

    for join in (join_as_the_template_does, join_as_the_helper_does):
        assert launch(flag_survives, join, nprocs=1) == [False]
