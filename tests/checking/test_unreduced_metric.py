"""The rule unreduced-metric."""

import pytest

from support.checking import check_edited, parametrize_cases

RULE = "unreduced-metric"
REDUCE = "dist.all_reduce(totals)"
# For validated.py: the loss is only printed.
NO_DECISIONS = {
    "scheduler.step(val_loss)": "",
    "if val_loss < best_loss and rank == 0:": "if rank == 0:",
    "if bad_epochs >= 10:\n            break": "",
}
LOGGED_TRAINING_LOSS = {"optimizer.step()": "optimizer.step()\ndist.all_reduce(loss.detach())"}
LOADER = "DataLoader(val_set, 8, sampler=DistributedSampler(val_set, shuffle=False))"
SLICES = "[part[rank::2] for part in val_set.tensors]"
NO_LOADER = {LOADER: f"list(zip(*(part.split(8) for part in {SLICES})))"}
SLICED_DATASET = {LOADER: f"DataLoader(TensorDataset(*{SLICES}), 8)"}
OWN_RANDOM_SPLIT = {
    "make_data(64), make_data(32)": (
        "torch.utils.data.random_split(make_data(96), [80, 16], "
        "torch.Generator().manual_seed(rank))"
    )
}
ONLY_PRINTED = {'self.log("Validation loss",': 'print("Validation loss",'}


@parametrize_cases(
    "base, edits",
    {
        "barrier": ("validated", NO_DECISIONS | LOGGED_TRAINING_LOSS | {REDUCE: "dist.barrier()"}),
        "no_loader": ("validated", NO_DECISIONS | NO_LOADER | {REDUCE: ""}),
        "sliced_dataset": ("validated", NO_DECISIONS | SLICED_DATASET | {REDUCE: ""}),
        "loss_from_the_model": ("trainer", ONLY_PRINTED),
    },
    quick=["barrier"],
)
def test_faulty_scripts(base, edits):
    _, report = check_edited(base, edits)
    found = [(finding["rule"], finding["severity"]) for finding in report["findings"]]
    assert found == [(RULE, "warning")], str(report)


@pytest.mark.slow
def test_a_checkpoint_that_every_rank_writes_does_not_hide_the_finding():
    edits = NO_DECISIONS | {REDUCE: "", "if val_loss < best_loss and rank == 0:": "if True:"}
    _, report = check_edited("validated", edits)
    found = [finding["rule"] for finding in report["findings"]]
    assert found == ["several-writers", RULE], str(report)


@pytest.mark.slow
def test_a_random_split_on_each_rank_does_not_hide_the_finding():
    _, report = check_edited("validated", NO_DECISIONS | OWN_RANDOM_SPLIT | {REDUCE: ""})
    assert RULE in [finding["rule"] for finding in report["findings"]], str(report)


OWN_ACCURACY = {
    'totals[0] += nn.functional.cross_entropy(model(inputs), labels, reduction="sum")': """
        outputs = model(inputs)
        totals[0] += nn.functional.cross_entropy(outputs, labels, reduction="sum")
        correct = (outputs.argmax(dim=1) == labels).sum()
    """
}
BOTH_REDUCED = OWN_ACCURACY | {REDUCE: f"{REDUCE}\ndist.all_reduce(correct)"}
THROUGH_SAVED_TENSORS = {REDUCE: 'torch.save({"totals": totals}, f"{dist.get_rank()}.pt")'}
GATHERED = {REDUCE: "dist.all_gather_object([None, None], totals)"}
AT_THE_END = {
    REDUCE: "history.append(totals)",
    "@torch.no_grad()": "history = []\n\n@torch.no_grad()",
    "dist.destroy_process_group()": "dist.all_reduce(torch.stack(history))",
}
THROUGH_FILES = {
    REDUCE: """
        with open(f"totals-{dist.get_rank()}.txt", "a") as file:
            print(totals.tolist(), file=file)
        dist.barrier()
    """
}
THROUGH_SAVES = {REDUCE: 'torch.save({"totals": totals}, f"totals-{dist.get_rank()}.pt")'}
THROUGH_A_STORE = {
    REDUCE: "dist.distributed_c10d._get_default_store().add('count', int(totals[1]))"
}
FUNCTIONAL = {
    REDUCE: """
        from torch.distributed._functional_collectives import all_reduce

        totals = all_reduce(totals, "sum", dist.group.WORLD)
    """
}
PREDICTIONS = {
    REDUCE: "",
    'totals[0] += nn.functional.cross_entropy(model(inputs), labels, reduction="sum")': (
        "print(model(inputs).argmax(dim=1).tolist())"
    ),
}


@parametrize_cases(
    "edits, outcome",
    {
        "own_accuracy": (OWN_ACCURACY, "computes 2 numbers from a batch but all-reduces only 1"),
        "both_reduced": (BOTH_REDUCED, "passed"),
        "through_saved_tensors": (THROUGH_SAVED_TENSORS, "through a file"),
        "gathered": (GATHERED, "passed"),
        "no_loader": (NO_LOADER, "passed"),
        "whole_tensor": ({LOADER: "[val_set[4:]]", REDUCE: ""}, "no evaluation was seen"),
        "functional_collective": (FUNCTIONAL, "through a collective"),
        "through_a_store": (THROUGH_A_STORE, "through a store"),
        "at_the_end": (AT_THE_END, "passed"),
        "through_files": (THROUGH_FILES, "through a file"),
        "through_saves": (THROUGH_SAVES, "through a file"),
        "predictions": (PREDICTIONS, "no metric was seen"),
    },
    quick=[],
)
def test_scripts_without_a_finding(edits, outcome):
    _, report = check_edited("validated", NO_DECISIONS | edits)
    assert report["findings"] == [] and report.exit_code == 0, str(report)
    reasons = {entry["rule"]: entry["reason"] for entry in report["not_checked"]}
    assert outcome in reasons.get(RULE, "passed"), str(report)
