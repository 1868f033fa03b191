"""A correct script gets no finding, however much it resembles a buggy one.

Each case also lists rules that must pass. Otherwise a checker that saw nothing would pass the test.
"""

from importlib.util import find_spec
from pathlib import Path

import pytest

from ddp_tutorial import check_script
from support import SCRIPTS, chats, require, templates
from support.checking import (
    OWN_SHARDS,
    RANDOM_WINDOWS,
    UNEVEN_SHARDS,
    check_edited,
    parametrize_cases,
    shuffled_stream,
)

WEIGHTS = {"replicas-differ", "zero-gradient"}
STEPS = WEIGHTS | {"wrong-gradient"}
DATA = {"same-data", "same-order"}
TRAINING = STEPS | DATA
SAVING = {"several-writers", "wrapped-checkpoint"}
ONE_PROCESS = {"differs-from-one-process"}
REDUCED = {"unreduced-metric"}
DECIDED = {"divergent-decision"}
NO_HANG = {"mismatched-collectives", "uneven-steps"}
USUAL = TRAINING | SAVING | NO_HANG | {"wrong-gpu", "extra-sync"}


def cases(quick=(), **named):
    """Run a test on each name=(base script, edits, rules that must pass)."""
    return parametrize_cases("base, edits, rules", named, quick)


def assert_clean(report, rules):
    assert report["findings"] == [], str(report)
    assert report.exit_code == 0, str(report)
    assert rules <= set(report["passed"]), str(report)


def assert_correct(base, edits, rules):
    _, report = check_edited(base, edits)
    assert_clean(report, rules)


ONE_DICT_AS_INPUT = {
    "def forward(self, tokens, targets):": """
        def forward(self, batch):
            tokens, targets = batch["tokens"], batch["targets"]
    """,
    "self.model(**batch)": "self.model(batch)",
    "self.model(**self.to_device(batch))": "self.model(self.to_device(batch))",
}
VERY_LONG = {
    "TRAINING_TEXTS = 256": "TRAINING_TEXTS = 320_000",
    "epochs=2": "epochs=3000",
    "gamma=0.95": "gamma=1",
}


@cases(
    quick=["classic", "no_wrapper_loader_or_sampler", "slurm"],
    classic=("classic", {}, USUAL | {"same-noise", "evaluation-count"}),
    keyword_inputs=("trainer", {}, USUAL | {"same-noise", "evaluation-count"}),
    dict_input=("trainer", ONE_DICT_AS_INPUT, USUAL),
    truncated=("trainer", VERY_LONG, TRAINING | SAVING | {"evaluation-count"}),
    no_wrapper_loader_or_sampler=("manual", {}, STEPS | {"same-data", "several-writers"}),
    slurm=("on_slurm", {}, USUAL | {"batchnorm"}),
    own_processes=("spawned", {}, USUAL),
    two_optimizers=("gan", {}, WEIGHTS | DATA),
)
def test_styles_of_script(base, edits, rules):
    assert_correct(base, edits, rules)


# Eight bits make 256 different rows, and there are 512 samples.
DUPLICATES = {"torch.randn(count, 8)": "torch.randint(2, (count, 8)).float()"}
DUPLICATES_WITHOUT_LOADER = {
    "torch.randn(512, 8, generator=shared)": "torch.randint(2, (512, 8), generator=shared).float()"
}
GLOBAL_BATCH_SLICED = {
    "num_replicas=size, rank=rank": "num_replicas=1, rank=0",
    "DataLoader(train_set, BATCH,": "DataLoader(train_set, BATCH * size,",
    "inputs, labels = inputs.cuda(), labels.cuda()": """
        local = slice(dist.get_rank(), None, dist.get_world_size())
        inputs, labels = inputs[local].cuda(), labels[local].cuda()
    """,
}

EVERY_NTH_BATCH = {
    "num_replicas=size, rank=rank": "num_replicas=1, rank=0",
    "for inputs, labels in loader:": """
        for number, (inputs, labels) in enumerate(loader):
            if number % dist.get_world_size() != dist.get_rank():
                continue
    """,
}
REPEATED_AUGMENTATION = {
    "sampler = DistributedSampler(train_set, num_replicas=size, rank=rank)": """
        class Several(DistributedSampler):
            def __iter__(self):
                order = torch.randperm(512, generator=torch.Generator().manual_seed(self.epoch))
                return iter(order.repeat_interleave(3)[rank:512:size].tolist())

        class Noisy(TensorDataset):
            def __getitem__(self, index):
                sample, label = super().__getitem__(index)
                return sample + 0.1 * torch.randn(8), label

        train_set = Noisy(*train_set.tensors)
        sampler = Several(train_set)
    """
}
ENDLESS_STREAM = shuffled_stream("itertools.count()") | {
    "for inputs, labels in loader:": "for inputs, labels in islice(loader, 24):",
    "import os": "import os\nfrom itertools import islice",
}
FOUR_REPEATS = {old: new.replace("(3)", "(4)") for old, new in REPEATED_AUGMENTATION.items()}


@cases(
    quick=["own_shards_with_no_sampler"],
    every_nth_batch=("classic", EVERY_NTH_BATCH, STEPS | {"same-data"}),
    repeated_augmentation=("classic", REPEATED_AUGMENTATION, STEPS),
    as_many_repeats_as_ranks=("classic", FOUR_REPEATS, STEPS),
    endless_stream=("classic", ENDLESS_STREAM, STEPS),
    true_duplicates=("classic", DUPLICATES, TRAINING),
    true_duplicates_with_no_loader=("manual", DUPLICATES_WITHOUT_LOADER, STEPS),
    random_windows=("manual", RANDOM_WINDOWS, STEPS),
    own_shards_with_no_sampler=("classic", OWN_SHARDS, TRAINING),
    global_batch_sliced=("classic", GLOBAL_BATCH_SLICED, STEPS),
    training_set_padded=("classic", {"make_data(512)": "make_data(510)"}, TRAINING),
)
def test_ways_to_split_the_data(base, edits, rules):
    assert_correct(base, edits, rules)


def test_a_shuffle_that_repeats_a_few_batches_by_chance():
    """One loop runs three epochs of two batches, and the last epoch has the first one's order."""
    edits = {
        "for epoch in range(2):": "for epoch in range(1):",
        "order.split(BATCH * size)": "[order.chunk(2)[half] for half in (0, 1, 1, 0, 0, 1)]",
    }
    _, report = check_edited("manual", edits)
    assert_clean(report, STEPS)
    assert "perhaps by chance" in str(report)


# There are as many micro-batches as ranks, so the loss seems to be divided by the world size.
ACCUMULATION = {
    "for epoch in range(2):": """
        from contextlib import nullcontext

        scaler = torch.amp.GradScaler("cuda", init_scale=1024)
        for epoch in range(2):
    """,
    "train_epoch(ddp_model, loader, optimizer)": """
        for number, (inputs, labels) in enumerate(loader, start=1):
            is_last_micro_batch = number % 4 == 0
            with nullcontext() if is_last_micro_batch else ddp_model.no_sync():
                with torch.autocast("cuda", dtype=torch.float16):
                    loss = nn.functional.cross_entropy(ddp_model(inputs.cuda()), labels.cuda())
                scaler.scale(loss / 4).backward()
            if is_last_micro_batch:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.1)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    """,
}
TOKEN_WEIGHTED = {
    "text[1:].clone()": "text[1:].clone()\ntargets[2 + index % 11 :] = -100",
    "targets.flatten())": 'targets.flatten(), reduction="sum")',
    'loss = self.model(**batch)["loss"]': """
        count = (batch["targets"] != -100).sum()
        dist.all_reduce(count)
        loss = self.model(**batch)["loss"] * self.size / count
    """,
}
SUMMED_OVER_THE_GLOBAL_BATCH = {
    "labels[local_indices])": 'labels[local_indices], reduction="sum") / len(global_batch)',
    "weight.grad /= size": "",
}
LOSS_DIVIDED_THEN_SUMMED = {
    "loss.backward()": "(loss / size).backward()",
    "weight.grad /= size": "",
}
# The checks use four ranks, so these constants equal the world size by chance.
CONSTANT_WEIGHT = {"loss.backward()": "world_size = 4\n(loss / world_size).backward()"}
ONLY_ON_FOUR_RANKS = CONSTANT_WEIGHT | {"BATCH = 16": 'BATCH = {"4": 16}[os.environ["WORLD_SIZE"]]'}
FOUR_MICRO_BATCHES = {
    "loss.backward()": "",
    "loss = nn.functional.cross_entropy(model(inputs), labels)": """
        size = 4
        for micro_step, (x, y) in enumerate(zip(inputs.chunk(size), labels.chunk(size))):
            model.require_backward_grad_sync = micro_step == size - 1
            (nn.functional.cross_entropy(model(x), y) / size).backward()
    """,
}
# The backward pass of this all-reduce sums too, which cancels the division.
DIFFERENTIABLE_MEAN = {
    "loss.backward()": """
        from torch.distributed.nn.functional import all_reduce
        (all_reduce(loss) / dist.get_world_size()).backward()
    """
}
NO_OPTIMIZER = {
    "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)": "",
    "optimizer.step()": """
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
    """,
}
# With plain SGD, this is the same as averaging the gradients.
WEIGHTS_AVERAGED = {
    "average_gradients(model.parameters())": "",
    "optimizer.step()": """
        optimizer.step()
        for weight in model.parameters():
            dist.all_reduce(weight.data)
            weight.data /= size
    """,
}
# L-BFGS uses the loss to decide when to stop, so all ranks must give it the same loss.
LBFGS = {
    "nn.Dropout(0.1),": "",
    "SGD(model.parameters(), lr=0.1)": "LBFGS(model.parameters(), lr=0.1, max_iter=3)",
    "train_epoch(ddp_model, loader, optimizer)": """
        for inputs, labels in loader:
            def closure():
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(ddp_model(inputs.cuda()), labels.cuda())
                loss.backward()
                mean_loss = loss.detach() / size
                dist.all_reduce(mean_loss)
                return mean_loss

            optimizer.step(closure)
    """,
}


@cases(
    quick=["accumulation_clipping_and_scaler"],
    accumulation_clipping_and_scaler=("classic", ACCUMULATION, TRAINING | {"extra-sync"}),
    token_weighted_loss=("trainer", TOKEN_WEIGHTED, TRAINING | ONE_PROCESS),
    summed_over_the_global_batch=("manual", SUMMED_OVER_THE_GLOBAL_BATCH, WEIGHTS),
    loss_divided_then_summed=("manual", LOSS_DIVIDED_THEN_SUMMED, WEIGHTS),
    constant_weight=("classic", CONSTANT_WEIGHT, TRAINING),
    only_on_four_ranks=("classic", ONLY_ON_FOUR_RANKS, WEIGHTS),
    four_micro_batches=("classic", FOUR_MICRO_BATCHES, TRAINING),
    differentiable_mean=("classic", DIFFERENTIABLE_MEAN, WEIGHTS),
    no_optimizer=("manual", NO_OPTIMIZER, {"replicas-differ", "same-data"}),
    weights_averaged=("manual", WEIGHTS_AVERAGED, {"zero-gradient", "same-data"}),
    lbfgs=("classic", LBFGS, DATA | {"replicas-differ"}),
)
def test_ways_to_take_a_step(base, edits, rules):
    assert_correct(base, edits, rules)


JOIN = {
    "train_epoch(ddp_model, loader, optimizer)": """
        with ddp_model.join():
            train_epoch(ddp_model, loader, optimizer)
    """
}
AGREED_MINIMUM = {
    "train_epoch(ddp_model, loader, optimizer)": """
        from itertools import islice

        steps = torch.tensor(len(loader), device="cuda")
        dist.all_reduce(steps, op=dist.ReduceOp.MIN)
        train_epoch(ddp_model, islice(loader, steps.item()), optimizer)
    """
}


@cases(
    join=("classic", UNEVEN_SHARDS | JOIN, DATA),
    agreed_minimum=("classic", UNEVEN_SHARDS | AGREED_MINIMUM, TRAINING),
)
def test_uneven_data_that_does_not_hang(base, edits, rules):
    assert_correct(base, edits, rules)


ONE_SEED = {"torch.manual_seed(rank)": "torch.manual_seed(0)"}
# The ranks must draw the same permutation, or their slices of it would overlap.
SHARED_SHUFFLE = {", generator=shared.manual_seed(epoch)": ""}
OWN_CUDA_SEED = {"torch.manual_seed(1 + rank)": "torch.cuda.manual_seed(1 + rank)"}


@cases(
    one_seed_for_a_shared_shuffle=("manual", ONE_SEED | SHARED_SHUFFLE, STEPS),
    own_seed_on_the_gpu_only=("classic", OWN_CUDA_SEED, TRAINING),
)
def test_a_shared_seed_that_is_harmless(base, edits, rules):
    assert_correct(base, edits, rules)


# This forward pass has gradients enabled and the same samples on all ranks, but no backward pass.
FORWARD_THAT_ONLY_PRINTS = {
    "train_epoch(ddp_model, loader, optimizer)": """
        train_epoch(ddp_model, loader, optimizer)
        samples, targets = train_set[:BATCH]
        print((ddp_model(samples.cuda()).argmax(dim=1).cpu() == targets).sum().item())
    """
}
WHOLE_TEST_SET = {"range(dist.get_rank(), len(dataset), dist.get_world_size())": "None"}
ON_RANK_0_ALONE = {
    "dist.all_reduce(counts)": "",
    'print("Accuracy:", evaluate(model, test_set))': """
        if rank == 0:
            print("Accuracy:", evaluate(model, test_set))
        dist.barrier()
    """,
}


@cases(
    forward_that_only_prints=("classic", FORWARD_THAT_ONLY_PRINTS, TRAINING),
    all_of_it_on_every_rank=("classic", WHOLE_TEST_SET, TRAINING),
    all_of_it_on_rank_0=("classic", WHOLE_TEST_SET | ON_RANK_0_ALONE, TRAINING | NO_HANG),
)
def test_ways_to_evaluate(base, edits, rules):
    assert_correct(base, edits, rules)


def streamed_test_set(indices, noise="0"):
    return {
        "test_set = make_data(50)": f"""
            samples = make_data(50)

            class Stream(torch.utils.data.IterableDataset):
                def __iter__(self):
                    for index in {indices}:
                        yield samples[index][0] + {noise}, samples[index][1]

            test_set = Stream()
        """,
        "local_indices = range(dist.get_rank(), len(dataset), dist.get_world_size())": "",
        ", sampler=local_indices": "",
    }


PADDED = "torch.arange(rank, 52, size) % 50"


@parametrize_cases(
    "edits, passes",
    {
        "split": (streamed_test_set("range(rank, 50, size)"), True),
        "padded": (streamed_test_set(PADDED), False),
        "padded_and_augmented": (streamed_test_set(PADDED, "torch.randn(8)"), False),
    },
    quick=[],
)
def test_a_streamed_evaluation_passes_only_if_all_its_samples_differ(edits, passes):
    _, report = check_edited("classic", edits)
    assert_clean(report, TRAINING)
    assert ("evaluation-count" in report["passed"]) == passes, str(report)


FILE_FOR_EACH_RANK = {"if rank == 0:": "if True:", '"model.pt"': 'f"model-{rank}.pt"'}
ATOMIC_SAVE_READ_BACK = {
    '"model.pt")': '"model.partial")\nos.replace("model.partial", "model.pt")',
    'print("Accuracy:", evaluate(model, test_set))': """
        dist.barrier()
        model.load_state_dict(torch.load("model.pt", map_location=f"cuda:{gpu}"))
        print("Accuracy:", evaluate(model, test_set))
    """,
}


@cases(
    file_for_each_rank=("classic", FILE_FOR_EACH_RANK, SAVING),
    atomic_and_read_back=("classic", ATOMIC_SAVE_READ_BACK, SAVING),
)
def test_ways_to_save(base, edits, rules):
    assert_correct(base, edits, rules)


ONE_VISIBLE_GPU = {
    'device = torch.device("cuda", local_rank)': """
        os.environ["CUDA_VISIBLE_DEVICES"] = str(local_rank)
        device = torch.device("cuda", 0)
    """
}
SYNC_BATCHNORM = {
    "BATCH = 16": "BATCH = 4",
    "model = DistributedDataParallel(": """
        network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        model = DistributedDataParallel(
    """,
}


@cases(
    one_visible_gpu_for_each_rank=("on_slurm", ONE_VISIBLE_GPU, TRAINING | {"wrong-gpu"}),
    small_batches_through_sync_batchnorm=("on_slurm", SYNC_BATCHNORM, WEIGHTS | DATA),
)
def test_gpu_only_features(base, edits, rules):
    assert_correct(base, edits, rules)


ZERO = {
    "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)": """
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    """
}
FSDP2 = {
    "ddp_model = DistributedDataParallel(model, device_ids=[gpu])": """
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[0])
        ddp_model = fully_shard(model)
    """,
    "model.state_dict()": "whole",
    "if rank == 0:": """
        whole = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
        if rank == 0:
    """,
}


# Each rank gathers all ranks' features, and computes the logits of its own classes.
HEAD_SPLIT_BY_CLASS = {
    "weights = list(model.parameters())": """
        from torch.distributed.nn import all_gather

        own_classes = nn.Parameter(torch.full((1,), 1.0 + rank, device=device))
        weights = [*model.parameters(), own_classes]
    """,
    "criterion(model(images.to(device)), brightness.to(device))": (
        "(torch.cat(all_gather(model(images.to(device)))) * own_classes - 1).square().mean()"
    ),
}


@cases(
    zero=("classic", ZERO, DATA),
    fsdp2=("classic", FSDP2, DATA),
    head_split_by_class=("on_slurm", HEAD_SPLIT_BY_CLASS, DATA),
)
def test_sharding(base, edits, rules):
    assert_correct(base, edits, rules)


@pytest.mark.slow
def test_accelerate():
    require(find_spec("accelerate"), "accelerate")
    assert_correct("accelerated", {}, TRAINING | REDUCED | ONE_PROCESS | {"several-writers"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, args, rules",
    [
        ("templates/train_ddp.py", ["--epochs", "2"], USUAL | {"evaluation-count", "schedule"}),
        (
            "templates/train_resumable.py",
            ["--epochs", "2"],
            USUAL | DECIDED | {"evaluation-count", "schedule", "bad-resume"},
        ),
        (
            "templates/train_streaming.py",
            ["--epochs", "2"],
            TRAINING | SAVING | DECIDED | {"evaluation-count", "schedule", "bad-resume"},
        ),
        ("04_multi_gpu.py", ["2"], TRAINING | {"several-writers"}),
        (
            "06_fault_tolerance.py",
            ["2"],
            WEIGHTS | {"same-data", "several-writers", "schedule", "bad-resume"},
        ),
    ],
    ids=["train_ddp", "train_resumable", "train_streaming", "04", "06"],
)
def test_the_courses_own_scripts(script, args, rules):
    assert_clean(check_script(SCRIPTS / script, args), rules | ONE_PROCESS | REDUCED)


def test_the_pretraining_template():
    Path("text.txt").write_text(" ".join(map(str, range(3000))))
    args = [*templates.TINY_GPT, "--text", "text.txt", "--accumulate", 2, "--steps", 100]
    report = check_script(SCRIPTS / "templates/train_lm.py", args)
    assert_clean(
        report, USUAL | ONE_PROCESS | REDUCED | DECIDED | {"evaluation-count", "bad-resume"}
    )
    assert not Path("runs").exists()


@pytest.mark.slow
def test_the_fine_tuning_template():
    """It renames the folder of an earlier model, and saves a fast tokenizer in a new one."""
    require(find_spec("transformers"), "transformers")
    model = chats.save_tiny_model()
    data = chats.write_chats(chats.random_chats(41))  # The last batch leaves rank 1 no sample.
    Path("out/model").mkdir(parents=True)
    Path("out/model/config.json").write_text("earlier")
    args = ["--model", model, "--data", data, "--batch-size", 2, "--accumulate", 2, "--out", "out"]
    report = check_script(SCRIPTS / "templates/finetune_lm.py", args, nodes=1)
    # Its epochs are in one list, which hides their ends and the length of a shortened run.
    assert_clean(report, USUAL - {"same-order", "uneven-steps"} | DECIDED | {"bad-resume"})
    assert sorted(Path("out").rglob("*")) == [Path("out/model"), Path("out/model/config.json")]
    assert Path("out/model/config.json").read_text() == "earlier"
