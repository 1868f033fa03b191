"""A correct script with one bug added gets exactly one finding, from the expected rule."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from ddp_tutorial import check_script
from support import chats, require, templates
from support.checking import (
    RANDOM_WINDOWS,
    UNEVEN_SHARDS,
    check_edited,
    detect_hangs_sooner,
    parametrize_cases,
    shuffled_stream,
)

EXIT_CODES = {"fault": 1, "warning": 0}


def cases(**named):
    """Run a test on each name=(base script, edits). All but the first case need --slow."""
    return parametrize_cases("base, edits", named, quick=list(named)[:1])


def assert_finds_only(rule, severity, base, edits):
    script, report = check_edited(base, edits)
    found = [(finding["rule"], finding["severity"]) for finding in report["findings"]]
    assert found == [(rule, severity)], str(report)
    assert report.exit_code == EXIT_CODES[severity], str(report)

    (finding,) = report["findings"]
    assert Path(finding["file"]).resolve() == script
    assert 1 <= finding["line"] <= len(script.read_text().splitlines())
    assert rule not in report["passed"]
    assert rule not in [entry["rule"] for entry in report["not_checked"]]


def augmented(noise):
    """An edit of classic.py that adds random noise to every sample."""
    return {
        "train_set = make_data(512)": f"""
            import random

            class Augmented(TensorDataset):
                def __getitem__(self, index):
                    sample, label = super().__getitem__(index)
                    return sample + {noise}, label

            train_set = Augmented(*make_data(512).tensors)
        """
    }


UNFROZEN_LATER = {
    "ddp_model = Distributed": "model[0].requires_grad_(False)\nddp_model = Distributed",
    "range(2)": "range(12)",
    "sampler.set_epoch(epoch)": "sampler.set_epoch(epoch)\nmodel[0].requires_grad_(epoch >= 5)",
}
PARAMETER_OUTSIDE = {
    "weights = list(model.parameters())": """
        gain = nn.Parameter(torch.ones(1, device=device))
        weights = [*model.parameters(), gain]
    """,
    "model(images.to(device))": "gain * model(images.to(device))",
}


@cases(
    no_averaging=("manual", {"average_gradients(model.parameters())": ""}),
    no_broadcast=("manual", {"dist.broadcast(weight.data, src=0)": "pass"}),
    wrapper_bypassed=("classic", {"train_epoch(ddp_model,": "train_epoch(model,"}),
    unfrozen_in_a_later_epoch=("classic", UNFROZEN_LATER),
    only_rank_0_steps=("on_slurm", {"optimizer.step()": "if rank == 0:\n    optimizer.step()"}),
    parameter_outside_the_wrapper=("on_slurm", PARAMETER_OUTSIDE),
    scheduler_on_rank_0=(
        "trainer",
        {"self.scheduler.step()": "if self.rank == 0:\n    self.scheduler.step()"},
    ),
)
def test_replicas_differ(base, edits):
    assert_finds_only("replicas-differ", "fault", base, edits)


OWN_SHUFFLES = {
    "sampler=sampler": "shuffle=True",
    "sampler.set_epoch(epoch)": "",
}


@cases(
    identical_batches=("classic", {"num_replicas=size, rank=rank": "num_replicas=1, rank=0"}),
    global_batch_not_split=("manual", {"global_batch[rank::size]": "global_batch"}),
    own_shuffles_augmented=("classic", OWN_SHUFFLES | augmented("0.1 * torch.randn(8)")),
    own_shuffles_of_a_stream=("classic", shuffled_stream("[0]")),
    own_shuffles_with_no_loader=(
        "manual",
        {
            "shared.manual_seed(epoch))": "shared.manual_seed(epoch * size + rank))",
            "randn(512": "randn(1024",
        },
    ),
    samplers_seeded_differently=("trainer", {"seed=7": "seed=self.rank"}),
    local_rank_in_the_sampler=("on_slurm", {"rank=rank, shuffle": "rank=local_rank, shuffle"}),
    random_windows_from_one_seed=(
        "manual",
        RANDOM_WINDOWS | {"torch.manual_seed(rank)": "torch.manual_seed(0)"},
    ),
)
def test_same_data(base, edits):
    assert_finds_only("same-data", "fault", base, edits)


CYCLED = {
    "for epoch in range(2):": "from itertools import cycle, islice\nfor epoch in range(1):",
    "train_epoch(ddp_model, loader,": "train_epoch(ddp_model, islice(cycle(loader), 10**9),",
}


@cases(
    no_set_epoch_augmented=(
        "classic",
        {"sampler.set_epoch(epoch)": ""} | augmented("0.1 * torch.randn(8)"),
    ),
    always_epoch_0=("trainer", {"set_epoch(epoch)": "set_epoch(0)"}),
    cycled=("classic", CYCLED),
    one_seed_for_every_epoch=("manual", {"manual_seed(epoch)": "manual_seed(0)"}),
)
def test_same_order(base, edits):
    assert_finds_only("same-order", "fault", base, edits)


@pytest.mark.slow
def test_a_bug_in_the_resumable_template_is_found_despite_augmentation():
    """Its sampler yields (seed, indices). The samples' contents would differ in any order."""
    script = Path(templates.edited("train_resumable.py", data=templates.AWKWARD_DATA))
    source = script.read_text()
    script.write_text(source.replace("seed=seed, drop_last", "shuffle=False, drop_last"))
    report = check_script(script, ["--epochs", 2], nodes=1)
    assert [finding["rule"] for finding in report["findings"]] == ["same-order"], str(report)
    assert {"same-data", "same-noise"} <= set(report["passed"]), str(report)


def test_never_shuffling_is_only_a_warning():
    assert_finds_only("same-order", "warning", "on_slurm", {"shuffle=True": "shuffle=False"})


SUMMED = {"weight.grad /= size": ""}
CLIPPED = {
    "optimizer.step()": """
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
    """
}
DIVIDED_IN_A_CLOSURE = {
    "loss.backward()": "",
    "optimizer.step()": "optimizer.step(closure=lambda: (loss / size).backward())",
}
BY_THE_GLOBAL_COUNT = {
    "targets.flatten())": 'targets.flatten(), reduction="sum")',
    'loss = self.model(**batch)["loss"]': """
        count = (batch["targets"] != -100).sum()
        dist.all_reduce(count)
        loss = self.model(**batch)["loss"] / count
    """,
}
DIVIDED_AFTER_DDP = {
    "loss.backward()": """
        loss.backward()
        for weight in weights:
            weight.grad /= size
    """
}


@cases(
    summed_then_clipped=("manual", SUMMED | CLIPPED),
    mean_by_hand_then_summed=(
        "manual",
        SUMMED
        | {
            "labels[local_indices])": 'labels[local_indices], reduction="sum") / len(local_indices)'
        },
    ),
    divided_by_the_global_count_under_ddp=("trainer", BY_THE_GLOBAL_COUNT),
    divided_by_one_nodes_gpus=("manual", {"/= size": "/= torch.cuda.device_count()"}),
    inside_a_closure=("on_slurm", DIVIDED_IN_A_CLOSURE),
    divided_again_after_ddp=("on_slurm", DIVIDED_AFTER_DDP),
    loss_divided_by_the_world_size=(
        "classic",
        {"loss.backward()": "n = dist.get_world_size()\n(loss / n).backward()"},
    ),
)
def test_wrong_gradient(base, edits):
    assert_finds_only("wrong-gradient", "fault", base, edits)


# The softmax of a single logit is always 1, so the loss is always 0.
ONE_CLASS = {
    "nn.Linear(32, 4)": "nn.Linear(32, 1)",
    "inputs[:, :4].argmax(dim=1)": "torch.zeros(count, dtype=torch.long)",
}


@cases(
    cross_entropy_of_one_class=("classic", ONE_CLASS),
    cleared_before_the_step=(
        "trainer",
        {"loss.backward()": "loss.backward()\nself.optimizer.zero_grad()"},
    ),
)
def test_zero_gradient(base, edits):
    assert_finds_only("zero-gradient", "fault", base, edits)


LOGGED_ON_RANK_0 = {
    'self.log("Training loss", last_loss)': """
        if self.rank == 0:
            self.log("Training loss", last_loss)
    """
}
LOGGED_NOW_AND_THEN = {
    "range(2)": "range(10**6)",
    "optimizer.step()": """
        optimizer.step()
        if rank == 0 and (epoch + 1) % 999 == 0:
            dist.all_reduce(loss.detach())
    """,
}
BROADCAST_ON_RANK_0 = {
    "dist.broadcast(weight.data, src=0)": """
        if rank == 0:
            dist.broadcast(weight.data, src=0)
    """
}


@cases(
    all_reduce_on_rank_0=("trainer", LOGGED_ON_RANK_0),
    joins_with_its_local_rank=("on_slurm", {'"nccl", rank=rank': '"nccl", rank=local_rank'}),
    logged_on_rank_0_now_and_then=("on_slurm", LOGGED_NOW_AND_THEN),
    broadcast_on_rank_0=("manual", BROADCAST_ON_RANK_0),
)
def test_mismatched_collectives(base, edits, monkeypatch):
    detect_hangs_sooner(monkeypatch)
    assert_finds_only("mismatched-collectives", "fault", base, edits)


LONG_UNEVEN_STREAM = {
    "loader = DataLoader(train_set, BATCH, sampler=sampler, pin_memory=True)": """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (make_data(BATCH).tensors for _ in range(100 + rank))

        loader = DataLoader(Stream(), batch_size=None)
    """
}
LONG_UNEVEN_GENERATOR = {
    "in order.split(BATCH * size):": "in (torch.randperm(512)[:64] for _ in range(100 + rank)):"
}
# Rank 0 has 50,001 batches and the others 50,000, so a short run never gets to the hang.
HUGE_UNEVEN_SHARDS = {
    "TRAINING_TEXTS = 256": "TRAINING_TEXTS = 1_600_001",
    "gamma=0.95": "gamma=1",
    "self.sampler = DistributedSampler(texts, seed=7)": """
        local_indices = range(self.rank, len(texts), self.size)
        self.sampler = torch.utils.data.SubsetRandomSampler(local_indices)
    """,
    "self.sampler.set_epoch(epoch)": "",
}


@cases(
    hangs=("classic", UNEVEN_SHARDS),
    long_stream=("classic", LONG_UNEVEN_STREAM),
    long_generator=("manual", LONG_UNEVEN_GENERATOR),
    would_hang_after_a_long_epoch=("trainer", HUGE_UNEVEN_SHARDS),
)
def test_uneven_steps(base, edits):
    assert_finds_only("uneven-steps", "fault", base, edits)


PICKLED = {
    "if rank == 0:": 'with open("weights", "wb") as file:',
    'torch.save(model.state_dict(), "model.pt")': "pickle.dump(model.state_dict(), file)",
    "BATCH = 16": "import pickle\nBATCH = 16",
}


@cases(
    every_rank=("manual", {"if rank == 0:": "if True:"}),
    pickled=("manual", PICKLED),
    one_on_each_node=("on_slurm", {"if rank == 0:": "if local_rank == 0:"}),
)
def test_several_writers(base, edits):
    assert_finds_only("several-writers", "fault", base, edits)


NO_DEVICE_CHOSEN = {"torch.cuda.set_device(gpu)": "", ", device_ids=[gpu]": ""}


@cases(
    global_rank_as_the_gpu=("on_slurm", {'"cuda", local_rank': '"cuda", rank'}),
    no_device_chosen=("classic", NO_DEVICE_CHOSEN),
    all_on_gpu_0=("spawned", {"train(gpu=rank)": "train(gpu=0)"}),
)
def test_wrong_gpu(base, edits):
    assert_finds_only("wrong-gpu", "fault", base, edits)


PADDED_TEST_SET = {
    "range(dist.get_rank(), len(dataset), dist.get_world_size())": (
        "DistributedSampler(dataset, shuffle=False)"
    )
}


@cases(
    padded_accuracy=("classic", PADDED_TEST_SET),
    padded_loss=("trainer", {"VALIDATION_TEXTS = 48": "VALIDATION_TEXTS = 45"}),
)
def test_evaluation_count(base, edits):
    assert_finds_only("evaluation-count", "warning", base, edits)


JITTER_FROM_ONE_SEED = {
    "torch.manual_seed(rank)": "torch.manual_seed(0)",
    "model(inputs[local_indices])": "model(inputs[local_indices] + 0.1 * torch.randn(BATCH, 8))",
}
ONE_PYTHON_SEED = {"torch.manual_seed(1 + rank)": "torch.manual_seed(1 + rank)\nrandom.seed(0)"}


@cases(
    seeded_by_local_rank=("classic", {"1 + rank": "1 + gpu"}),
    one_seed_for_all_ranks=("trainer", {"100 + self.rank": "100"}),
    augmentation_in_the_loop=("manual", JITTER_FROM_ONE_SEED),
    augmentation_in_the_dataset=("classic", ONE_PYTHON_SEED | augmented("random.gauss(0, 0.1)")),
)
def test_same_noise(base, edits):
    assert_finds_only("same-noise", "warning", base, edits)


@cases(
    state_dict=("classic", {"model.state_dict()": "ddp_model.state_dict()"}),
    inside_a_snapshot=("trainer", {"self.model.module.state_dict()": "self.model.state_dict()"}),
)
def test_wrapped_checkpoint(base, edits):
    assert_finds_only("wrapped-checkpoint", "warning", base, edits)


ACCUMULATED_OVER_BATCHES = {
    "train_epoch(ddp_model, loader, optimizer)": """
        for number, (inputs, labels) in enumerate(loader, start=1):
            loss = nn.functional.cross_entropy(ddp_model(inputs.cuda()), labels.cuda())
            (loss / 2).backward()
            if number % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    """
}
AVERAGED_AGAIN = {
    "loss.backward()": """
        loss.backward()
        for weight in weights:
            dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
    """
}
ACCUMULATED_OVER_HALVES = {
    "loss.backward()": "",
    'loss = self.model(**batch)["loss"]': """
        for tokens, targets in zip(batch["tokens"].chunk(2), batch["targets"].chunk(2)):
            loss = self.model(tokens=tokens, targets=targets)["loss"] / 2
            loss.backward()
    """,
}


@cases(
    batches_without_no_sync=("classic", ACCUMULATED_OVER_BATCHES),
    averaged_again_by_hand=("on_slurm", AVERAGED_AGAIN),
    halves_without_no_sync=("trainer", ACCUMULATED_OVER_HALVES),
)
def test_extra_sync(base, edits):
    assert_finds_only("extra-sync", "warning", base, edits)


SMALL_BATCHES = {"BATCH = 16": "BATCH = 4"}


@cases(
    batchnorm_2d=("on_slurm", SMALL_BATCHES),
    batchnorm_1d=("classic", SMALL_BATCHES | {"nn.Tanh()": "nn.BatchNorm1d(32), nn.Tanh()"}),
)
def test_batchnorm(base, edits):
    assert_finds_only("batchnorm", "warning", base, edits)


def findings_in_template(name, old, new, args):
    script = templates.edited(name)
    templates.replace_once(script, old, new)
    report = check_script(script, [*args, "--accumulate", 2], nodes=1)
    return [(finding["rule"], finding["severity"]) for finding in report["findings"]]


SHUFFLED_INDEX = "shuffled_index(index, self.windows, hash((self.seed, epoch)))"


@parametrize_cases(
    "old, new, finding",
    {
        "one_shuffle": ("hash((self.seed, epoch))", "self.seed", ("same-order", "fault")),
        "no_shuffle": (SHUFFLED_INDEX, "index", ("same-order", "warning")),
        "same_windows": (
            "offset in range(dist.get_rank(),",
            "offset in range(0,",
            ("same-data", "fault"),
        ),
        "never_synced": ("enabled=is_last", "enabled=False", ("replicas-differ", "fault")),
    },
    quick=["one_shuffle"],
)
def test_a_bug_in_the_pretraining_template(old, new, finding):
    Path("text.txt").write_text(" ".join(map(str, range(1000))))
    args = [*templates.TINY_GPT, "--text", "text.txt", "--steps", 50]
    assert findings_in_template("train_lm.py", old, new, args) == [finding]


@pytest.mark.slow
def test_a_bug_in_the_fine_tuning_template():
    """The loss is divided by the global token count, and DDP's averaging is not undone."""
    require(find_spec("transformers"), "transformers")
    model = chats.save_tiny_model()
    data = chats.write_chats(chats.random_chats(40))
    args = ["--model", model, "--data", data, "--batch-size", 2, "--epochs", 1]
    found = findings_in_template("finetune_lm.py", "loss * dist.get_world_size()", "loss", args)
    assert found == [("wrong-gradient", "fault")]


def only_finding(base, edits):
    """Return the one finding's rule, its line of source code and its message."""
    script, report = check_edited(base, edits)
    assert len(report["findings"]) == 1, str(report)
    (finding,) = report["findings"]
    line = script.read_text().splitlines()[finding["line"] - 1]
    return finding["rule"], line, finding["message"]


@pytest.mark.slow
def test_a_sync_flag_that_is_set_after_the_forward_pass_is_named():
    late_flag = """
        for micro_step in range(2):
            loss = nn.functional.cross_entropy(model(inputs), labels) / 2
            model.require_backward_grad_sync = micro_step == 1
            loss.backward()
    """
    edits = {
        "loss.backward()": "",
        "loss = nn.functional.cross_entropy(model(inputs), labels)": late_flag,
    }
    rule, _, message = only_finding("classic", edits)
    assert rule == "replicas-differ" and "before the forward pass" in message


@pytest.mark.slow
def test_a_split_that_differs_between_ranks_is_named():
    split = "train_set, test_set = torch.utils.data.random_split(train_set, [448, 64])"
    seed = "torch.manual_seed(1 + rank)"
    rule, line, message = only_finding("classic", {seed: f"{seed}\n{split}"})
    assert rule == "same-data" and "random_split" in line and "inflates the score" in message


@pytest.mark.slow
def test_a_save_in_a_helper_is_cited_with_its_caller():
    edits = {
        "if rank == 0:": "def save():",
        "dist.destroy_process_group()": "save()\ndist.destroy_process_group()",
    }
    rule, line, message = only_finding("manual", edits)
    caller = Path("manual.py").read_text().splitlines().index("save()") + 1
    assert rule == "several-writers" and "torch.save" in line
    assert f"called from manual.py:{caller}." in message
