"""`ddp-tutorial upgrade` for train_lm.py, and that template's stored runs of each format.

tests/formats/v1/train_lm is from the template of commit 3a06445: a snapshot after 4 of 8 steps, and
the final model.pt. template-v2-lm was stopped at the same step, on the same text. template-weights
has the logits of the first under its own template, and the second's weights without a stop.
"""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from support import ROOT, load
from support.templates import (
    LM,
    TEMPLATES,
    TINY_GPT,
    edited,
    error_on_warm_ranks,
    files_in,
    generated,
    imported,
    logged,
    on_warm_ranks,
)

FORMATS = ROOT / "tests/formats"
FORMAT_1 = FORMATS / "v1/train_lm"
FLAGS = ("--text", FORMAT_1 / "text.txt", *TINY_GPT, "--steps", 8, "--out", "out")
SNAPSHOT = Path("out/snapshot.pt")
MODEL = Path("out/model.pt")


@pytest.fixture
def old_run():
    shutil.copytree(FORMAT_1, "out", ignore=shutil.ignore_patterns("text.txt"))


def assert_gives_old_logits(name):
    lm = imported(LM)
    model = lm.load_trained_model(lm.parse_args(["--out", "out"]))
    stored = load(FORMATS / "template-weights/template-v1-lm-logits.pt")
    torch.testing.assert_close(model(stored["inputs"]), stored[name], atol=1e-4, rtol=0)


def test_the_upgraded_weights_give_the_old_logits_and_generate(old_run, cli):
    with pytest.raises(SystemExit, match="run `ddp-tutorial upgrade out`"):
        generated("Rank 1")
    before = files_in("out")
    code, output, _ = cli("upgrade", "out")
    assert code == 0 and "out/model.pt is from another run" in output
    for warning in ("same --text", "batches will differ", "test loss will be optimistic"):
        assert warning in output
    for name, data in before.items():
        assert files_in("out")[name.replace(".", ".format1.")] == data

    assert generated("Rank 1", "--max-new-tokens", 5).startswith("Rank 1")
    assert_gives_old_logits("model.pt")
    MODEL.unlink()
    assert_gives_old_logits("snapshot.pt")


def test_training_goes_on_from_the_saved_step_with_the_old_moments(old_run, cli):
    old = load(SNAPSHOT)
    assert "run `ddp-tutorial upgrade out`" in error_on_warm_ranks(TEMPLATES / LM, *FLAGS)
    cli("upgrade", "out")
    upgraded = load(SNAPSHOT)
    record_first_state = """
plain_step = train_step
def train_step(ddp_model, loss_fn, inputs, targets, state, args):
    if state.step == 4 and dist.get_rank() == 0:
        torch.save([(p, state.optimizer.state[p]) for p in state.model.parameters()], "first.pt")
    return plain_step(ddp_model, loss_fn, inputs, targets, state, args)
"""
    on_warm_ranks(edited(LM, record_first_state), *FLAGS, "--log-every", 1)

    # The old optimizer numbered the matrices first. Each is found by its values, not by its name.
    old_weights = sorted(old["model"].values(), key=lambda weight: weight.dim() == 1)
    for weight, state in load("first.pt"):
        (index,) = [index for index, other in enumerate(old_weights) if other.equal(weight)]
        torch.testing.assert_close(state, old["optimizer"]["state"][index], atol=0, rtol=0)
    final = load(SNAPSHOT)
    assert [step for step, _ in logged("out", "loss")] == [5, 6, 7, 8]
    assert {int(state["step"]) for state in final["optimizer"]["state"].values()} == {8}
    assert [group["fused"] for group in final["optimizer"]["param_groups"]] == [True, True]
    # The template would silently ignore a setting whose name it does not know.
    assert upgraded["settings"].items() <= final["settings"].items()
    assert len(upgraded["settings"]) == 11 and upgraded.keys() == final.keys()


@pytest.mark.slow
def test_an_fp16_run_keeps_its_loss_scale(old_run, cli):
    old = load(SNAPSHOT)
    scaler = torch.amp.GradScaler("cpu", init_scale=128).state_dict() | {"_growth_tracker": 4}
    settings = old["settings"] | {"precision": "fp16"}
    torch.save(old | {"scaler": scaler, "settings": settings}, SNAPSHOT)
    cli("upgrade", "out")
    on_warm_ranks(TEMPLATES / LM, *FLAGS, "--precision", "fp16")
    assert load(SNAPSHOT)["scaler"] == scaler | {"_growth_tracker": 8}


def test_a_users_own_model_keeps_its_names(old_run, cli):
    weights = load(MODEL) | {"blocks.0.gate.weight": torch.ones(2)}
    torch.save(weights, MODEL)
    torch.save(load(SNAPSHOT) | {"model": weights}, SNAPSHOT)
    before = MODEL.read_bytes()
    code, output, _ = cli("upgrade", "out")
    assert code == 0 and "its weights keep their names" in output
    assert list(load(SNAPSHOT)["model"]) == list(weights) and MODEL.read_bytes() == before
    SNAPSHOT.unlink()
    code, _, errors = cli("upgrade", "out")
    assert code == 2 and "nothing to upgrade" in errors and MODEL.read_bytes() == before


def test_another_vocabulary_gets_advice(old_run, cli):
    snapshot = load(SNAPSHOT)
    snapshot["model"]["tokens"] = torch.zeros(300, 16)
    torch.save(snapshot, SNAPSHOT)
    assert "set VOCAB_SIZE to 300" in cli("upgrade", "out")[1]


def test_a_model_without_a_snapshot_gets_the_config_to_write_and_no_guess(old_run, cli):
    SNAPSHOT.unlink()
    original = MODEL.read_bytes()
    for _ in range(2):
        code, output, _ = cli("upgrade", "out")
        assert code == 0 and "create out/config.json" in output
        assert files_in("out").keys() == {"model.pt", "model.format1.pt"}
    assert Path("out/model.format1.pt").read_bytes() == original
    Path("out/config.json").write_text(output.splitlines()[-1].replace("HEADS", "4"))
    assert_gives_old_logits("model.pt")
    assert "current format" in cli("upgrade", "out")[1]


def test_an_existing_config_is_kept(old_run, cli):
    Path("out/config.json").write_text("my notes")
    cli("upgrade", "out")
    assert Path("out/config.format1.json").read_text() == "my notes"
    assert_gives_old_logits("model.pt")


@pytest.mark.parametrize("files_written", range(5))
def test_an_interrupted_upgrade_can_be_run_again(old_run, files_written, cli, monkeypatch):
    originals = files_in("out")
    plain_replace = Path.replace
    written = []

    def replace_until_the_disk_is_full(source, target):
        if len(written) == files_written:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written.append(plain_replace(source, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_the_disk_is_full)
        assert cli("upgrade", "out")[0] == 2
    assert cli("upgrade", "out")[0] == 0 and load(SNAPSHOT)["format"] == 2
    assert_gives_old_logits("model.pt")
    after = files_in("out")
    assert len(after) == 5
    assert all(after[name.replace(".", ".format1.")] == data for name, data in originals.items())
    assert "needs no upgrade" in cli("upgrade", "out")[1] and files_in("out") == after


@pytest.mark.parametrize("reason", ["is damaged", "NaN or inf"])
def test_a_bad_model_is_refused_before_anything_changes(old_run, reason, cli):
    torch.save(load(MODEL) | {"tokens": torch.tensor(torch.nan)}, MODEL)
    if reason == "is damaged":
        os.truncate(MODEL, 1000)
    before = files_in("out")
    code, _, errors = cli("upgrade", "out")
    assert code == 2 and "out/model.pt" in errors and reason in errors
    assert files_in("out") == before


def test_a_run_of_format_2_resumes_and_continues_its_metrics():
    shutil.copytree(FORMATS / "template-v2-lm", "out")
    stored = load(SNAPSHOT)
    metrics = Path("out/metrics.jsonl").read_text()
    on_warm_ranks(TEMPLATES / LM, *FLAGS, "--eval-every", 2)
    expected = load(FORMATS / "template-weights/template-v2-lm.pt")
    # The stored weights may have been rounded by another kind of CPU.
    torch.testing.assert_close(load(MODEL), expected, atol=1e-3, rtol=0)
    # The optimizer's own settings depend on the version of torch.
    names = list(stored["settings"])
    assert set(names[: names.index("optimizer")]) <= load(SNAPSHOT)["settings"].keys()
    assert (
        Path("out/tokens.bin").read_bytes() == (FORMATS / "template-v2-lm/tokens.bin").read_bytes()
    )

    all_metrics = Path("out/metrics.jsonl").read_text()
    assert all_metrics.startswith(metrics)
    assert [step for step, _ in logged("out", "test_loss")] == [2, 4, 6, 8]
    kinds = [frozenset(json.loads(line)) for line in all_metrics.splitlines()]
    assert set(kinds) == set(kinds[: metrics.count("\n")])
