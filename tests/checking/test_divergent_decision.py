"""The rule divergent-decision. No script here runs long enough to reach its plateau or its stop."""

from pathlib import Path

import pytest

from ddp_tutorial.checking.verdicts import Location
from ddp_tutorial.instrumenting.wording import source_line
from support.checking import check_edited, parametrize_cases

RULE = "divergent-decision"
STOP = "if bad_epochs >= 10:"
STOP_AND_BREAK = f"{STOP}\n            break"
SAVE = "if val_loss < best_loss and rank == 0:"
PLATEAU = "scheduler.step(val_loss)"
WHOLE_SET = {
    ", sampler=DistributedSampler(val_set, shuffle=False)": ", shuffle=True",
    "dist.all_reduce(totals)": "",
    "best_loss, bad_epochs =": "torch.manual_seed(rank)\nbest_loss, bad_epochs =",
}
STOPPER = """
class Patience:
    def __init__(self):
        self.record, self.misses, self.is_over = None, 0, False

    def __call__(self, loss):
        score = -loss
        if self.record is None:
            self.record = score
        elif score < self.record + 0.001:
            self.misses += 1
            if self.misses >= 10:
                self.is_over = True
        else:
            self.record, self.misses = score, 0
"""


@pytest.fixture(autouse=True)
def stopper_module():
    Path("stopper.py").write_text(STOPPER)


def with_stopper(code):
    start = "best_loss, bad_epochs ="
    return {
        start: f"from stopper import Patience\npatience = Patience()\n{start}",
        STOP_AND_BREAK: code,
    }


def after_step(code):
    return {"optimizer.step()": f"optimizer.step()\n{code}"}


FAULTY = {
    "own_loss_in_a_class": (
        with_stopper("patience(own_loss)\nif patience.is_over:\n    break"),
        "if patience.is_over:",
        "`score` was",
    ),
    "plateau_on_own_loss": ({PLATEAU: "scheduler.step(own_loss)"}, "scheduler.step", "was given"),
    "plateau_on_rank_0": (
        {PLATEAU: f"if rank == 0:\n    {PLATEAU}"},
        PLATEAU,
        "stepped only on rank 0",
    ),
    "own_scheduler": (
        {PLATEAU: 'if own_loss > 100.0:\n    optimizer.param_groups[0]["lr"] /= 2'},
        "if own_loss > 100.0:",
        "The learning rate depends",
    ),
    "flag_set_on_rank_0": (
        with_stopper(
            """
            if rank == 0:
                patience(val_loss)
            dist.barrier()
            if patience.is_over:
                return
            """
        ),
        "if patience.is_over:",
        "evaluated only on rank 0",
    ),
    "break_under_the_log_line": (
        {STOP_AND_BREAK: f"{STOP}\n    if rank == 0:\n        print('Stopping')\n        break"},
        "break",
        "Only rank 0 can leave",
    ),
    "exit_in_a_helper": (
        {
            "def main():": """
                def is_good(value):
                    return value.item() < 1e-6

                def finish_if_good(value):
                    if is_good(value):
                        raise SystemExit

                def main():
            """,
            **after_step("finish_if_good(loss)"),
        },
        "if is_good(value):",
        "Leaving the loop depends",
    ),
    "best_by_own_loss": (
        {SAVE: "if own_loss < best_own and rank == 0:\n    best_own = own_loss"}
        | {"best_loss, bad_epochs =": "best_own = 9.0\nbest_loss, bad_epochs ="},
        "if own_loss < best_own",
        "only its own share",
    ),
    "step_limit_on_rank_0": (
        {
            "for epoch in range(3):": "import itertools\nfor epoch in itertools.count():",
            STOP: "if rank == 0 and epoch >= 5000:",
        },
        "break",
        "Only rank 0 can leave",
    ),
    "time_limit_in_a_while": (
        {
            "for epoch in range(3):": """
                import time

                epoch, deadline = -1, time.monotonic() + 3600
                while epoch < 2 and time.monotonic() < deadline:
                    epoch += 1
            """
        },
        "while epoch < 2",
        "`time.monotonic()` was",
    ),
    "best_by_the_share_of_rank_0": (
        {
            SAVE: "if rank == 0 and val_loss < best_loss:",
            "dist.all_reduce(totals)": "",
            PLATEAU: "",
            STOP_AND_BREAK: "",
        },
        "if rank == 0 and val_loss < best_loss:",
        "only its own share",
    ),
}


@parametrize_cases("edits, line, evidence", FAULTY, quick=["own_loss_in_a_class"])
def test_faulty_scripts(edits, line, evidence):
    _, report = check_edited("validated", edits)
    (fault,) = [finding for finding in report["findings"] if finding["severity"] == "fault"]
    assert fault["rule"] == RULE, str(report)
    assert source_line(Location(fault["file"], fault["line"])).startswith(line), str(report)
    assert evidence in fault["message"], str(report)


AGREED = """
    if rank == 0:
        patience(val_loss)
    stop = patience.is_over
    decision = [stop]
    dist.broadcast_object_list(decision)
    stop = decision[0]
    if stop:
        break
    votes = torch.zeros(1)
    if own_loss < 1e-6:
        votes += 1
    dist.all_reduce(votes)
    if votes > 0:
        break
"""
HARMLESS_EXITS = """
if not loss.isfinite() or loss.item() > 1e6:
    raise SystemExit("The loss has exploded.")
if epoch * 2 >= 1000:
    break
for value in inputs[:, 0].tolist():
    if value > 0.5:
        break
"""
COPIED_LEARNING_RATE = """
    if rank == 0:
        scheduler.step(val_loss)
    rate = torch.tensor(optimizer.param_groups[0]["lr"])
    dist.broadcast(rate, src=0)
    optimizer.param_groups[0]["lr"] = rate.item()
"""
TOLD_IN_THE_BRANCH = """
    if rank == 0 and bad_epochs >= 10:
        dist.broadcast(torch.ones(1), src=0)
        break
    told = torch.zeros(1)
    dist.broadcast(told, src=0)
    if told:
        break
"""
JOIN = {
    "for epoch in range(3):": """
        with ddp_model.join():
            for inputs, labels in train_loader:
                loss = nn.functional.cross_entropy(ddp_model(inputs), labels)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if loss < 1e-6:
                    break
        for epoch in range(1, 3):
    """
}
CORRECT = {
    "all_reduced_loss": (after_step(HARMLESS_EXITS), True),
    "agreed_flags": (with_stopper(AGREED), True),
    "whole_set_on_every_rank": (WHOLE_SET, True),
    "rank_0_decides_and_tells": (
        {PLATEAU: COPIED_LEARNING_RATE, STOP_AND_BREAK: TOLD_IN_THE_BRANCH},
        False,
    ),
    "reduced_to_rank_0": (
        {"dist.all_reduce(totals)": "dist.reduce(totals, dst=0)", PLATEAU: "", STOP_AND_BREAK: ""},
        False,
    ),
    "join": (JOIN, False),
    "second_tracker_only_logs": (
        with_stopper(
            """
            patience(val_loss)
            logged = logged if epoch else Patience()
            logged(own_loss)
            if patience.is_over:
                break
            """
        ),
        False,
    ),
}


@parametrize_cases("edits, passes", CORRECT, quick=["all_reduced_loss"])
def test_correct_scripts(edits, passes):
    _, report = check_edited("validated", edits)
    assert report["findings"] == [] and report.exit_code == 0, str(report)
    assert (RULE in report["passed"]) == passes, str(report)
