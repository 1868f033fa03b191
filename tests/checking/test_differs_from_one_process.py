"""The rule that compares the first gradient with one process's, on the same samples."""

from pathlib import Path

import pytest
import torch

from ddp_tutorial import check_script
from ddp_tutorial.checking.recording.stored_values import concatenate, load, store
from ddp_tutorial.data.batches import LocalBatch
from support.checking import edited, parametrize_cases

RULE = "differs-from-one-process"


def check(base, edits):
    Path("train.py").write_text(edited(base, edits))
    report = check_script("train.py", nodes=1)
    assert report.exit_code == 0, str(report)
    return report


MEAN_OF_MEANS = {', reduction="sum") * dist.get_world_size() / count': ")"}
WORKERS_AND_ACCUMULATION = {
    "collate_fn=collate": "collate_fn=collate, num_workers=2",
    "ACCUMULATE = 1": "ACCUMULATE = 2",
}
UNEQUAL_BATCHES = {
    "DataLoader(train_set, BATCH,": "DataLoader(train_set, BATCH + rank,",
    "make_data(512)": "make_data(68)",
    "pin_memory=True": "drop_last=True",
}
OWN_FEATURES_PUT_BACK = {
    "return torch.cat(torch.distributed.nn.all_gather(features))": """
        parts = [torch.empty_like(features) for _ in range(size)]
        dist.all_gather(parts, features)
        parts[rank] = features
        return torch.cat(parts)
    """
}
LOCAL_ROWS = {
    "gather(left) @": "left @",
    "torch.arange(len(logits))": "rank * len(left) + torch.arange(len(left))",
}
NOISE_AND_BATCHNORM = {
    "nn.Tanh()": "nn.BatchNorm1d(16), nn.Tanh()",
    "model(left, right)": "model(left + torch.randn_like(left), right)",
}
TIMES_WORLD_SIZE = {"loss.backward()": "(loss * size).backward()"}


@parametrize_cases(
    "base, edits, words, line",
    {
        "mean_of_means": ("padded", MEAN_OF_MEANS, "mean of means", ".backward()"),
        "mean_of_means_accumulated": (
            "padded",
            MEAN_OF_MEANS | WORKERS_AND_ACCUMULATION,
            "mean of means",
            ".backward()",
        ),
        "unequal_batches": ("classic", UNEQUAL_BATCHES, "48.5%, 51.5%", ".backward()"),
        "gather_shortens": (
            "contrastive",
            OWN_FEATURES_PUT_BACK | NOISE_AND_BATCHNORM,
            "but 0.5 times its length",
            "dist.all_gather",
        ),
        "gather_turns": (
            "contrastive",
            OWN_FEATURES_PUT_BACK | LOCAL_ROWS,
            "° away",
            "dist.all_gather",
        ),
        "times_world_size": ("contrastive", TIMES_WORLD_SIZE, "but 2 times its length", "* size"),
    },
    quick=["mean_of_means"],
)
def test_a_difference_is_reported_with_its_cause(base, edits, words, line):
    report = check(base, edits)
    found = [(finding["rule"], finding["severity"]) for finding in report["findings"]]
    assert found == [(RULE, "warning")], str(report)
    (finding,) = report["findings"]
    assert words in finding["message"]
    assert line in Path("train.py").read_text().splitlines()[finding["line"] - 1]


ATTENTION = {
    "nn.Tanh()": """
        nn.Unflatten(1, (4, 4)),
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True),
        nn.Flatten()
    """
}


@parametrize_cases(
    "base, edits",
    {
        "global_token_count": ("padded", WORKERS_AND_ACCUMULATION),
        "gather_with_gradient": ("contrastive", LOCAL_ROWS | NOISE_AND_BATCHNORM),
        "lost_gradient_made_up_for": (
            "contrastive",
            OWN_FEATURES_PUT_BACK | TIMES_WORLD_SIZE | ATTENTION,
        ),
    },
    quick=["global_token_count"],
)
def test_a_script_that_equals_one_process_passes(base, edits):
    report = check(base, edits)
    assert report["findings"] == [] and RULE in report["passed"], str(report)


# Its gradient is a weighted mean of the ranks' gradients too.
ROOT_MEAN_SQUARE = "(sum(model(left, right)) - left[:, :4] ** 3).square().mean().sqrt()"


@parametrize_cases(
    "base, edits, reason",
    {
        "local_negatives": (
            "contrastive",
            {"gather(left) @ gather(right).T": "left @ right.T"},
            "local negatives",
        ),
        "sum_over_a_fixed_batch_size": (
            "padded",
            {"* dist.get_world_size() / count": "/ 4"},
            "0.5 times its length, which is expected",
        ),
        "root_mean_square": (
            "contrastive",
            {"compute_loss(*model(left, right))": ROOT_MEAN_SQUARE},
            "depends on the rest of its local batch",
        ),
        "learning_rate_makes_up_for_it": (
            "contrastive",
            TIMES_WORLD_SIZE | {"lr=0.1": "lr=0.1 / size"},
            "the learning rate makes up for it",
        ),
        "other_accumulation": (
            "padded",
            {"torch.manual_seed(0)": "torch.manual_seed(0)\nACCUMULATE = 4 // size"},
            "accumulates 4 micro-batches",
        ),
        "zero_gradient": (
            "padded",
            {"loss / ACCUMULATE": "loss * (number > 1)"},
            "the first gradient is zero",
        ),
        "fixed_world_size": (
            "padded",
            {'"gloo"': '"gloo", world_size=2'},
            "it asks for 2 ranks",
        ),
    },
    quick=["local_negatives"],
)
def test_a_difference_that_may_be_intended_is_not_a_finding(base, edits, reason):
    report = check(base, edits)
    reasons = {entry["rule"]: entry["reason"] for entry in report["not_checked"]}
    assert report["findings"] == [] and reason in reasons.get(RULE, ""), str(report)


def test_a_stored_sample_does_not_hold_the_whole_dataset(tmp_path):
    dataset = torch.randn(10_000, 4).bfloat16()
    path = store(tmp_path, {"row": dataset[7], "label": torch.tensor(3)})
    assert torch.equal(load(path)["row"], dataset[7]) and load(path)["label"].shape == ()
    assert path.stat().st_size < 1000


def test_batches_are_joined_only_if_their_other_fields_agree():
    first = LocalBatch([{"x": torch.tensor([1, 2]), "name": ["a", "b"]}])
    second = LocalBatch([{"x": torch.tensor([3]), "name": ["c"]}])
    (joined,) = concatenate([first, second]).micro_batches
    assert joined["x"].tolist() == [1, 2, 3] and joined["name"] == ["a", "b", "c"]
    with pytest.raises(ValueError, match="cannot be joined"):
        concatenate([first, second._replace(is_padding=True)])
