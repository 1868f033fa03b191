"""Lessons 03 and 04: an alternative answer to each exercise, and edits of its solution."""

import random

import numpy as np
import torch
import torch.distributed as dist


def average_gradients(model):
    """Builds the mean in a new tensor of the default dtype, and assigns that to `.grad`."""
    size = dist.get_world_size()
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        gathered = [torch.zeros(parameter.shape) for _ in range(size)]
        dist.all_gather(gathered, parameter.grad)
        mean = torch.zeros(parameter.shape)
        for gradient in gathered:
            mean += gradient / size
        parameter.grad = mean


def my_samples(count, epoch):
    order = list(range(count))
    random.Random(epoch).shuffle(order)
    per_rank = count // dist.get_world_size()
    yield from order[dist.get_rank() * per_rank :][:per_rank]


def batches_for(dataset, global_batch, epochs):
    """Uses no sampler or loader, and returns a list of lists instead of yielding tensors."""
    rng = np.random.default_rng(7)
    batches = []
    for _ in range(epochs):
        order = rng.permutation(len(dataset))
        for step in order[: len(order) // global_batch * global_batch].reshape(-1, global_batch):
            indices = np.split(step, dist.get_world_size())[dist.get_rank()]
            batches.append([dataset[index] for index in indices])
    return batches


steps_on_four_ranks = np.ceil(np.ceil(1003 / 4) / 50)

SIZE = "dist.get_world_size()"
RANK_SLICE = f"[dist.get_rank() :: {SIZE}]"
ALSO_RIGHT = {
    "my_samples": [
        (
            f"return order{RANK_SLICE}",
            "return torch.utils.data.DistributedSampler(range(count), seed=epoch)",
        )
    ],
    "batches_for": [("Sampler(dataset)", "Sampler(dataset, drop_last=True)")],
}
MISTAKES = {
    "average_gradients": [
        (SIZE, "1", "summed, not averaged"),
        (SIZE, "2", "You divide by 2"),
        (SIZE, "3", "You divide by 3"),
        (SIZE, f"{SIZE} ** 2", "divided twice"),
        ("dist.all_reduce(parameter.grad)", "", "never added them up"),
        ("parameter.grad", "parameter.gradient", "AttributeError"),
        ("parameter.grad", "parameter.data", "You changed the weights"),
        ("model.parameters()", "list(model.parameters())[:4]", "for every parameter?"),
        ("continue", "pass", "continue with the next. Your code raised"),
        (
            f"parameter.grad /= {SIZE}",
            "parameter.grad = dist.all_reduce(parameter.grad)",
            "do not assign its result",
        ),
        ("continue", "break", "until a layer is frozen"),
        ("continue", "parameter.grad = parameter * 0", "gave a frozen parameter a gradient"),
    ],
    "my_samples": [
        ("seed(epoch)", "seed(0)", "Epochs 0 and 1 have the same order"),
        ("seed(epoch)", "seed(epoch % 2)", "Epochs 0 and 2 have the same order"),
        ("seed(epoch)", "seed(epoch + dist.get_rank())", "twice, or never"),
        ("seed(epoch)", "seed(hash(f'epoch {epoch}'))", "the hash() of a string"),
        # Ranks that straddle a second disagree at once, and that feedback also names the clock.
        ("seed(epoch)", "seed(int(__import__('time').time()) + 9 * epoch)", "he clock"),
        (
            f"order{RANK_SLICE}",
            f"order[order % {SIZE} == dist.get_rank()]",
            "the same samples in every epoch",
        ),
        (RANK_SLICE, "", "not split"),
        (SIZE, "2", "they got [30, 30, 29]. Does your split use the world size"),
        (SIZE, "3", "they got [8, 7]"),
        ("dist.get_rank()", "0", "have the same samples"),
        ("randperm(count,", "randperm(60,", "not one of the samples, which are 0 to 21"),
        ("return ", "", "Is `return` missing? Return this rank's sample indices"),
        (RANK_SLICE, f".chunk({SIZE})", "is not a number"),
    ],
    "batches_for": [
        ("sampler.set_epoch(epoch)", "", "needs set_epoch"),
        ("Sampler(dataset)", "Sampler(dataset, shuffle=False)", "shuffle=False ignores set_epoch"),
        (f" // {SIZE}", "", "global batch size is 36"),
        (SIZE, "3", "global batch size is 6, not 10"),
        ("sampler=sampler", "shuffle=True", "not split"),
        ("Sampler(dataset)", "Sampler(dataset, seed=dist.get_rank())", "twice, or never"),
        ("DataLoader(dataset", "DataLoader(range(len(dataset))", "not one of the samples"),
        (
            "yield from loader",
            "import torch\n"
            "        order = torch.randperm(len(dataset), generator=torch.manual_seed(epoch))\n"
            f"        yield from dataset[order]{RANK_SLICE}.split(local_batch)",
            "two ranks take [5, 4] steps",
        ),
        ("yield from loader", "yield from (b.view(local_batch) for b in loader)", "batch is short"),
        ("range(epochs)", "range(2)", "3 epochs of 40 samples are 12 steps"),
        ("yield from", "return", "2 epochs of 60 samples are 10 steps"),
        ("yield from", "yield", "or yield this rank's batches"),
    ],
    "steps_on_four_ranks": [
        ("= 6", "= 21", "for one process"),
        ("= 6", "= 5", "251 samples"),
        ("= 6", "= 251 / 50", "a whole number"),
        ("= 6", "= 24", "each step together"),
    ],
}
