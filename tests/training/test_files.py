import os
import resource
import signal

import pytest
import torch

from ddp_tutorial import RankError, launch
from ddp_tutorial.training.files import checkpoint_path, new_run_folder, save_atomically
from support import load


@pytest.mark.parametrize(
    "reaction, message", [(signal.SIG_IGN, "Cannot write"), (signal.SIG_DFL, "killed by SIGXFSZ")]
)
def test_a_write_that_fails_or_dies_half_way_keeps_the_old_file(tmp_path, reaction, message):
    path = tmp_path / "checkpoint.pt"
    save_atomically("old", path)

    def save_too_much():
        signal.signal(signal.SIGXFSZ, reaction)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        save_atomically(torch.zeros(100_000), path)

    with pytest.raises(RankError, match=message):
        launch(save_too_much, nprocs=1)
    assert load(path) == "old"
    assert reaction == signal.SIG_DFL or os.listdir(tmp_path) == ["checkpoint.pt"]


def test_earlier_results_are_kept(tmp_path):
    for run in range(3):
        save_atomically(run, checkpoint_path(tmp_path, "name"))
    assert [load(f"checkpoint{part}.pt") for part in (".1", ".2", "")] == [0, 1, 2]


def test_runs_started_together_get_folders_of_their_own():
    assert len({new_run_folder("name") for _ in range(30)}) == 30
