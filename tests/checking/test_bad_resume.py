"""A script is run again from a save in the middle of its first run."""

from pathlib import Path

import pytest

from ddp_tutorial import UsageError, check_script
from ddp_tutorial.checking.rules import bad_resume
from ddp_tutorial.cli import parse_command
from support.checking import edited, parametrize_cases

LOAD_MODEL = 'model.load_state_dict(saved["model"])'
LOAD_OPTIMIZER = 'optimizer.load_state_dict(saved["optimizer"])'
LOAD_SCHEDULER = 'scheduler.load_state_dict(saved["scheduler"])'
LOAD_EPOCH = 'first_epoch = saved["epoch"]'
LOOK = 'if os.path.exists("last.pt"):'
WRAP = "ddp_model = DistributedDataParallel(model)"
LOOP = "for epoch in range(first_epoch, 3):"
SGD = "torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"
STEP_LR = "StepLR(optimizer, step_size=5, gamma=0.5)"
WEIGHTS_ONLY = {LOAD_OPTIMIZER: "", LOAD_SCHEDULER: "", LOAD_EPOCH: ""}
BY_FLAG = {
    "import os": "import os\nimport sys",
    LOOK: "if len(sys.argv) > 1:",
    'torch.load("last.pt")': "torch.load(sys.argv[2])",
}
# Rank 0 loads the weights, and DDP then copies them to the other ranks.
BEFORE_WRAPPING = {
    WRAP: "",
    LOAD_MODEL: f"if rank == 0:\n    {LOAD_MODEL}",
    LOOP: f"{WRAP}\n{LOOP}",
}
LONG_EPOCHS = {"randn(64, 8": "randn(20_000, 8"}
COUNTS_STEPS = LONG_EPOCHS | {
    "first_epoch = 0": "first_epoch = step = 0",
    LOAD_EPOCH: 'step = saved["epoch"]\nfirst_epoch = step // len(loader)',
    "optimizer.step()": "optimizer.step()\nstep += 1",
    "save(epoch + 1)": "save(step)",
}
SAVES_ARGS = {
    "import os": "import argparse\nimport os",
    '"epoch": next_epoch}': '"epoch": next_epoch, "args": argparse.Namespace()}',
}


def check(base, edits, **options):
    """Return "fault", "passed" or "not checked", and the message or the reason."""
    Path("train.py").write_text(edited(base, edits))
    report = check_script("train.py", nodes=1, **options)
    assert [path.name for path in Path().iterdir()] == ["train.py"]
    findings = {each["rule"]: each for each in report["findings"] if each["severity"] == "fault"}
    assert set(findings) <= {"bad-resume"} and report.exit_code == len(findings), str(report)
    if findings:
        return "fault", findings["bad-resume"]["message"]
    reasons = {each["rule"]: each["reason"] for each in report["not_checked"]}
    return ("not checked", reasons["bad-resume"]) if "bad-resume" in reasons else ("passed", "")


FAULTY = {
    "on_rank_0_only": (
        "resumable",
        {LOAD_MODEL: f"if rank == 0:\n    {LOAD_MODEL}"},
        "On rank 1, the saved weights were missing in 4 of 4",
    ),
    "optimizer_on_rank_0_only": (
        "resumable",
        BEFORE_WRAPPING | {LOAD_OPTIMIZER: f"if rank == 0:\n    {LOAD_OPTIMIZER}"},
        "On rank 1, the optimizer's state",
    ),
    "optimizer_built_again": (
        "resumable",
        {LOOP: f"optimizer = {SGD}\n{LOOP}"},
        "On every rank, the optimizer's state",
    ),
    "scheduler_not_loaded": ("resumable", {LOAD_SCHEDULER: ""}, "scheduler started again"),
    "saved_before_the_scheduler_steps": (
        "resumable",
        {
            STEP_LR: "ExponentialLR(optimizer, 0.5)",
            "scheduler.step()": "",
            "save(epoch + 1)": "save(epoch + 1)\nscheduler.step()",
        },
        "was 0.05 instead of 0.025",
    ),
    "wrapper_keys_are_ignored": (
        "resumable",
        WEIGHTS_ONLY
        | {
            '"model": model.': '"model": ddp_model.',
            LOAD_MODEL: 'model.load_state_dict(saved["model"], strict=False)',
        },
        "strict=False hides that",
    ),
    "wrapper_keys_are_rejected": (
        "resumable",
        {'"model": model.': '"model": ddp_model.'},
        "could not resume from its own last.pt: only one",
    ),
    "checkpoint_holds_an_object": (
        "resumable",
        SAVES_ARGS,
        "it holds an object of argparse.Namespace",
    ),
    "number_is_used_as_a_tensor": (
        "resumable",
        {LOAD_EPOCH: 'first_epoch = saved["epoch"].item()'},
        "'int' object has no attribute 'item'",
    ),
    "rate_is_an_epoch_ahead": (
        "resumable",
        {
            STEP_LR: "ExponentialLR(optimizer, 0.5)",
            LOAD_EPOCH: f"{LOAD_EPOCH}\noptimizer.param_groups[0]['lr'] *= 0.5",
            LOOP: "for epoch in range(first_epoch, 4):",
        },
        "was 0.0125 instead of 0.025, as in the epoch after",
    ),
    "epoch_restarts_in_a_shortened_run": (
        "resumable",
        LONG_EPOCHS | {LOAD_EPOCH: ""},
        "batches of epoch 0 again",
    ),
    "finished_epoch_is_repeated": (
        "resumable",
        {"save(epoch + 1)": "save(epoch)"},
        "batches of epoch 1 again",
    ),
    "step_restarts": (
        "by_steps",
        {'step = json.loads((folders[-1] / "progress.json").read_text())["step"]': ""},
        "the learning rate in step 9 was 0.001 instead of 0.0006",
    ),
    "unseeded_weights_not_loaded": (
        "by_steps",
        {
            'model.module.load_state_dict(torch.load(folders[-1] / "model.pt"))': "",
            "1e-3 * (1": "1e-5 * (1",
        },
        "On every rank, the saved weights were missing",
    ),
    "order_restarts_without_a_loader": (
        "manual",
        {
            "for epoch in range(2):": """
                import os

                first_epoch = 0
                if os.path.exists("last.pt"):
                    weights, first_epoch = torch.load("last.pt")
                    model.load_state_dict(weights)
                    optimizer.load_state_dict(torch.load("optimizer.pt"))
                for epoch in range(first_epoch, 2):
                    if rank == 0 and epoch > first_epoch:
                        torch.save([model.state_dict(), epoch], "last.pt")
                        torch.save(optimizer.state_dict(), "optimizer.pt")
            """,
            "shared.manual_seed(epoch)": "shared",
        },
        "batches of epoch 0 again",
    ),
}


@parametrize_cases("base, edits, words", FAULTY, quick=["on_rank_0_only"])
def test_a_faulty_resume_is_found(base, edits, words):
    verdict, message = check(base, edits)
    assert verdict == "fault" and words in message, message


CORRECT = {
    "rank_0_loads_before_wrapping": ("resumable", BEFORE_WRAPPING, "passed"),
    "random_batches": ("by_steps", {}, "passed"),
    "forced_save_holds_only_the_epoch": (
        "by_steps",
        {
            "step in (4, 8)": "step % 1000 == 0",
            "step-{step}": "step-{step // 1000}",
            '{"step": step}': '{"step": step // 1000 * 1000}',
        },
        "may be repeating an unfinished epoch",
    ),
    "plain_sgd_and_warm_restarts": (
        "resumable",
        {
            ", momentum=0.9": "",
            STEP_LR: "CosineAnnealingWarmRestarts(optimizer, T_0=2)",
            LOAD_OPTIMIZER: "",
        },
        "passed",
    ),
    "sharded_optimizer": (
        "resumable",
        {
            "import os": "import os\nfrom torch.distributed.optim import ZeroRedundancyOptimizer",
            SGD: "ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)",
            'state["optimizer"] = optimizer.state_dict()': """
                optimizer.consolidate_state_dict()
                state["optimizer"] = optimizer.state_dict() if rank == 0 else None
            """,
        },
        "passed",
    ),
    "interrupted_epoch_starts_again": (
        "resumable",
        {"optimizer.step()": "optimizer.step()\nsave(epoch)", "save(epoch + 1)": ""},
        "passed",
    ),
    "epoch_from_the_step_count": ("resumable", COUNTS_STEPS, "the epochs were shortened"),
    "batch_from_the_step_count": (
        "resumable",
        COUNTS_STEPS
        | {
            "for images, labels in loader:": """
                skipped = step if epoch == first_epoch else 0
                for images, labels in DataLoader(dataset, 8, sampler=list(sampler)[8 * skipped :]):
            """
        },
        "passed",
    ),
    "refused_load_is_tried_again": (
        "resumable",
        SAVES_ARGS
        | {
            'saved = torch.load("last.pt")': """
                try:
                    saved = torch.load("last.pt")
                except Exception:
                    saved = torch.load("last.pt", weights_only=False)
            """
        },
        "passed",
    ),
    "placeholder_outlasts_a_shortened_epoch": (
        "resumable",
        LONG_EPOCHS
        | {
            "first_epoch = 0": "first_epoch = last_labels = seen = 0",
            "optimizer.step()": """
                optimizer.step()
                seen += 1
                last_labels = labels if seen > 1000 else last_labels
            """,
            '"epoch": next_epoch}': '"epoch": next_epoch, "labels": last_labels}',
            LOAD_EPOCH: f'{LOAD_EPOCH}\nlast_labels = saved["labels"].cpu()',
        },
        "stopped with AttributeError",
    ),
    "rate_is_lowered_on_purpose": (
        "resumable",
        {
            STEP_LR: "ExponentialLR(optimizer, 0.5)",
            LOAD_EPOCH: f"{LOAD_EPOCH}\noptimizer.param_groups[0]['lr'] *= 0.3",
            LOOP: "for epoch in range(first_epoch, 4):",
        },
        "may be intended",
    ),
    "fine_tuning": (
        "resumable",
        WEIGHTS_ONLY | {'torch.save(state, "': 'torch.save({"model": state["model"]}, "'},
        "as for fine-tuning",
    ),
    "evaluates_the_last_model": (
        "resumable",
        WEIGHTS_ONLY
        | {
            "import os": "import copy\nimport os",
            LOAD_MODEL: 'copy.deepcopy(model).load_state_dict(saved["model"])',
        },
        "did not resume",
    ),
    "averaged_weights": (
        "resumable",
        {
            WRAP: f"{WRAP}\naverage = torch.optim.swa_utils.AveragedModel(model)",
            "optimizer.step()": "optimizer.step()\naverage.update_parameters(model)",
            '"model": model.': '"model": average.module.',
        },
        "may be an average",
    ),
}


@parametrize_cases("base, edits, words", CORRECT, quick=["rank_0_loads_before_wrapping"])
def test_a_deliberate_design_gets_no_finding(base, edits, words):
    verdict, reason = check(base, edits)
    assert verdict != "fault" and words in f"{verdict} {reason}", reason


@pytest.mark.slow
def test_a_script_that_never_looks_for_its_checkpoint_is_not_run_again(monkeypatch):
    monkeypatch.setattr(bad_resume, "record_run", lambda plan: pytest.fail("It was run again."))
    verdict, reason = check("resumable", BY_FLAG)
    assert verdict == "not checked" and '--resume-args "--resume last.pt"' in reason


@pytest.mark.slow
def test_the_advice_names_a_checkpoint_that_is_a_folder():
    edits = BY_FLAG | {
        'os.replace("last.tmp", "last.pt")': """
            os.mkdir(f"epoch-{next_epoch}")
            os.replace("last.tmp", f"epoch-{next_epoch}/weights.pt")
            torch.save(torch.get_rng_state(), f"epoch-{next_epoch}/rng_state.pt")
        """
    }
    _, reason = check("resumable", edits)
    assert '--resume-args "--resume epoch-2"' in reason


@pytest.mark.slow
def test_resume_args_may_name_a_checkpoint_that_is_later_deleted():
    edits = BY_FLAG | {
        LOAD_OPTIMIZER: "",
        'os.replace("last.tmp", "last.pt")': """
            os.replace("last.tmp", f"epoch {next_epoch}.pt")
            if next_epoch > 1:
                os.remove(f"epoch {next_epoch - 1}.pt")
        """,
    }
    verdict, message = check("resumable", edits, resume_args="--resume 'epoch 1.pt'")
    assert verdict == "fault" and "after step 4. On every rank, the optimizer's state" in message


@pytest.mark.slow
def test_a_crash_on_resuming_is_quoted():
    verdict, reason = check("resumable", BY_FLAG, resume_args=["--resume", "typo.pt"])
    assert verdict == "not checked" and "FileNotFoundError" in reason and "typo.pt" in reason


@pytest.mark.slow
@pytest.mark.parametrize("saved_epoch, is_found", [("epoch", True), ("epoch + 1", False)])
def test_the_order_is_checked_although_the_gradients_are_zero(saved_epoch, is_found):
    edits = {
        "labels).backward()": "labels).mul(0).backward()",
        'torch.save(state, "last.tmp")': 'torch.save(state, "last.pt")',
        'os.replace("last.tmp", "last.pt")': "",
        "save(epoch + 1)": f"save({saved_epoch})",
    }
    Path("train.py").write_text(edited("resumable", edits))
    report = check_script("train.py", nodes=1)
    assert ("batches of epoch 1 again" in str(report)) == is_found, str(report)
    assert ("bad-resume" in {each["rule"] for each in report["not_checked"]}) != is_found


def test_resume_args_may_be_a_single_flag():
    args = parse_command(["check", "--resume-args", "--resume", "train.py", "--", "--lr", "1"])
    assert (args.resume_args, args.script_args) == ("--resume", ["--lr", "1"])


def test_resume_args_with_an_open_quote_are_refused():
    Path("train.py").touch()
    with pytest.raises(UsageError, match="Cannot split --resume-args"):
        check_script("train.py", resume_args="--resume 'last.pt")
