"""`ddp-tutorial upgrade`, and the templates' stored snapshots of each format.

test_lm_upgrade.py covers train_lm.py. The classifiers' runs in tests/formats/template-* were
stopped in mid-epoch, on two ranks, and their models have dropout. Those of format 1 are from the
templates of commit 3a06445. For each run, template-weights has the weights that the same template
reached in two epochs without a stop.
"""

import errno
import json
import os
import runpy
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import torch

from ddp_tutorial import RankError
from support import ROOT, load
from support.templates import edited, on_warm_ranks

FORMATS = ROOT / "tests/formats"
SNAPSHOT = Path("out/snapshot.pt")
ORIGINAL = Path("out/snapshot.format1.pt")


def copy_run(name):
    shutil.copytree(FORMATS / name, "out")


def resume(name):
    template, flags = "train_resumable.py", ()
    if name.endswith("streaming"):
        template = "train_streaming.py"
        flags = "--shards", FORMATS / "v1-mid-epoch/shards", "--batch-size", 2
    script = edited(template, Path("out/model.txt").read_text())
    on_warm_ranks(script, "--epochs", 2, "--out", "out", *flags)


def assert_equals_uninterrupted_run(name):
    expected = load(FORMATS / f"template-weights/{name}.pt")
    # The stored weights may have been rounded by another kind of CPU.
    torch.testing.assert_close(load("out/model.pt"), expected, atol=1e-5, rtol=0)


def edit_snapshot(**changes):
    torch.save(load(SNAPSHOT) | changes, SNAPSHOT)


def files_of_run():
    return {path.name: path.read_bytes() for path in Path("out").glob("[!.]*")}


def assert_refused(cli, reason):
    before = files_of_run()
    code, _, errors = cli("upgrade", "out")
    assert (code, errors.count("\n")) == (2, 1) and reason in errors, errors
    assert files_of_run() == before


@pytest.mark.parametrize(
    "name, data_settings",
    [
        ("template-v1", ["number of samples", "global batch size"]),
        (
            "template-v1-streaming",
            ["number of shards", "number of ranks", "--batch-size", "--workers"],
        ),
    ],
)
def test_an_upgraded_run_equals_the_old_uninterrupted_one(name, data_settings, cli, capsys):
    copy_run(name)
    before = files_of_run()
    with pytest.raises(RankError, match="run `ddp-tutorial upgrade out`"):
        resume(name)
    assert files_of_run() == before

    code, output, _ = cli("upgrade", "out")
    assert code == 0 and f"Kept the original as {ORIGINAL}" in output
    assert ORIGINAL.read_bytes() == before["snapshot.pt"]
    assert not Path("out/model.pt").exists()
    upgraded = load(SNAPSHOT)
    common_settings = ["data source", "--seed", "--lr", "--precision"]
    assert upgraded["settings"].keys() == {*data_settings, *common_settings}

    resume(name)
    epoch, step, _ = load(ORIGINAL)["progress"]
    assert step > 0 and f"at epoch {epoch}, step {step}" in capsys.readouterr().out
    assert_equals_uninterrupted_run(name)
    # The template would silently ignore a setting whose name it does not know.
    assert upgraded["settings"].items() <= load(SNAPSHOT)["settings"].items()
    assert upgraded.keys() == load(SNAPSHOT).keys()


@pytest.mark.parametrize("name", ["template-v2", "template-v2-streaming"])
def test_a_run_of_format_2_resumes_and_continues_its_metrics(name):
    copy_run(name)
    stored_settings = load(SNAPSHOT)["settings"]
    stored_metrics = Path("out/metrics.jsonl").read_text()
    resume(name)
    assert_equals_uninterrupted_run(name)
    # The optimizer's and the scheduler's own settings depend on the version of torch.
    names = list(stored_settings)
    own_names = {*names[: names.index("scheduler") + 1], "inputs", "targets"}
    assert own_names <= load(SNAPSHOT)["settings"].keys()
    metrics = Path("out/metrics.jsonl").read_text()
    assert metrics.startswith(stored_metrics) and metrics != stored_metrics

    def kinds_of_record(text):
        return {frozenset(json.loads(line)) for line in text.splitlines()}

    assert kinds_of_record(metrics) == kinds_of_record(stored_metrics)


def test_each_rank_keeps_its_rng_states_and_gets_its_own_for_numpy(cli):
    copy_run("template-v1")
    old_states = [
        (python, cpu, torch.tensor([rank], dtype=torch.uint8))
        for rank, (python, cpu, _) in enumerate(load(SNAPSHOT)["generators"])
    ]
    edit_snapshot(generators=old_states)
    cli("upgrade", "out")
    first, second = load(SNAPSHOT)["rng_states"]
    for new, (python, cpu, cuda) in zip([first, second], old_states):
        assert new["python"] == python and new["torch"].equal(cpu) and new["cuda"].equal(cuda)
    assert first["numpy"] != second["numpy"]


def test_what_an_edited_template_added_is_carried_over(cli):
    copy_run("template-v1")
    edit_snapshot(average={"decay": 0.99})
    cli("upgrade", "out")
    assert load(SNAPSHOT)["format"] == 2 and load(SNAPSHOT)["average"] == {"decay": 0.99}


def test_a_second_upgrade_changes_nothing(cli):
    copy_run("template-v1-streaming")
    assert "--workers 0" in cli("upgrade", "out")[1]
    after_first = files_of_run()
    code, output, _ = cli("upgrade", "out")
    assert code == 0 and "train_streaming.py's current format, and needs no upgrade" in output
    assert files_of_run() == after_first


def test_an_earlier_original_is_not_overwritten(cli):
    copy_run("template-v1")
    ORIGINAL.write_bytes(b"from an earlier run")
    original = SNAPSHOT.read_bytes()
    cli("upgrade", "out")
    assert ORIGINAL.read_bytes() == b"from an earlier run"
    assert Path("out/snapshot.format1.1.pt").read_bytes() == original


def test_a_full_disk_leaves_the_snapshot_and_a_later_upgrade_works(cli, monkeypatch):
    def save_a_part(contents, file):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    copy_run("template-v1")
    original = SNAPSHOT.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_a_part)
        code, _, errors = cli("upgrade", "out")
    assert code == 2 and "No space left" in errors and SNAPSHOT.read_bytes() == original
    assert cli("upgrade", "out")[0] == 0 and load(SNAPSHOT)["format"] == 2
    assert files_of_run().keys() == {"model.txt", SNAPSHOT.name, ORIGINAL.name}


@pytest.mark.parametrize(
    "shards, is_private",
    [
        ("https://127.0.0.1/{0..2}.tar?token=SECRET", True),
        ("https://user:SECRET@127.0.0.1/{0..2}.tar", True),
        ("pipe:fetch --key SECRET {0..2}.tar", True),
        ("data/{0..2}.tar", False),
        (4096, False),  # With no --shards, the template saved the number of samples.
    ],
)
def test_a_token_stays_only_in_the_original_which_is_private(shards, is_private, cli):
    copy_run("template-v1-streaming")
    edit_snapshot(settings=load(SNAPSHOT)["settings"] | {"data": (shards, 3)})
    SNAPSHOT.chmod(0o644)
    code, output, errors = cli("upgrade", "out")
    assert code == 0 and "SECRET" not in output + errors
    with_token = [name for name, data in files_of_run().items() if b"SECRET" in data]
    assert with_token == ([ORIGINAL.name] if is_private else [])
    assert stat.S_IMODE(ORIGINAL.stat().st_mode) == (0o600 if is_private else 0o644)
    assert ("only you can read it" in output) == is_private


def test_a_finished_run_gets_its_missing_model(cli, capsys):
    copy_run("template-v1")
    edit_snapshot(progress=(2, 0, 0.0))
    assert "out/model.pt" in cli("upgrade", "out")[1]
    resume("template-v1")
    assert "already finished" in capsys.readouterr().out
    torch.testing.assert_close(load("out/model.pt"), load(ORIGINAL)["model"], atol=0, rtol=0)


def test_an_existing_model_is_left_alone(cli):
    copy_run("template-v1")
    edit_snapshot(progress=(2, 0, 0.0))
    Path("out/model.pt").write_bytes(b"weights")
    assert cli("upgrade", "out")[0] == 0 and Path("out/model.pt").read_bytes() == b"weights"


@pytest.mark.parametrize(
    "name, writer",
    [
        ("v1/run", "fit"),
        ("template-v2-lm", "train_lm.py"),
        ("template-v2", "train_resumable.py"),
        ("template-v2-finetune", "finetune_lm.py"),
    ],
)
def test_a_current_format_needs_no_upgrade(name, writer, cli):
    copy_run(name)
    edit_snapshot(scheduler={"lr": np.float64(0.1)})  # torch.load rejects this by default.
    before = files_of_run()
    code, output, _ = cli("upgrade", "out")
    assert code == 0 and f"{writer}'s current format, and needs no upgrade" in output
    assert files_of_run() == before


@pytest.mark.parametrize("damage", ["empty", "truncated", "zeroed weights"])
def test_a_damaged_snapshot_is_refused(damage, cli):
    copy_run("template-v1")
    data = SNAPSHOT.read_bytes()
    weights = load(SNAPSHOT)["model"]["3.weight"].numpy().tobytes()
    damaged = {
        "empty": b"",
        "truncated": data[:-100],
        "zeroed weights": data.replace(weights, bytes(len(weights))),
    }
    SNAPSHOT.write_bytes(damaged[damage])
    assert_refused(cli, "out/snapshot.pt is damaged")


@pytest.mark.parametrize(
    "changes, reason",
    [
        ({"format": 3}, "newer format 3"),
        ({"settings": None}, "not written by a template or by fit"),
        ({"settings": {"format": 1}}, "finish the run with that copy"),
        ({"model": {"weight": torch.tensor([1, torch.nan])}}, "NaN or inf"),
    ],
)
def test_a_snapshot_that_cannot_be_converted_is_refused(changes, reason, cli):
    copy_run("template-v1")
    edit_snapshot(**changes)
    assert_refused(cli, reason)


def test_a_missing_snapshot_is_refused(cli):
    assert_refused(cli, "There is no out/snapshot.pt")
    assert not Path("out").exists()


def test_a_folder_is_refused_until_its_job_ends(cli):
    copy_run("template-v1")
    template = runpy.run_path(edited("train_resumable.py"))
    with template["lock_folder"](Path("out")):
        assert_refused(cli, "A job is running in out")
    assert cli("upgrade", "out")[0] == 0
