"""Lessons 01 and 02: an alternative answer to each exercise, and edits of its solution."""

import math

import torch
import torch.distributed as dist

from support.exercises import all_gather_object


def one_step(model, optimizer, images, labels):
    log_probs = model(images).log_softmax(dim=1)
    loss = -(log_probs * torch.eye(2)[labels]).sum() / len(labels)
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters)):
        parameter.grad = gradient
    optimizer.step()
    return loss.item()


steps_in_an_epoch = torch.tensor(1000 / 64).ceil()


def global_mean(values):
    numbers = [number for local in all_gather_object(values.tolist()) for number in local]
    return math.fsum(numbers) / len(numbers)


def swap(mine):
    outgoing = mine.clone()
    if dist.get_rank() == 0:
        dist.send(outgoing, dst=1)
        dist.recv(mine, src=1)
    else:
        dist.recv(mine, src=0)
        dist.send(outgoing, dst=0)
    return mine


ALSO_RIGHT = {
    "one_step": [("optimizer.zero_grad()", "model.zero_grad(set_to_none=False)")],
    "global_mean": [("total / count", "(total / count).reshape(1).numpy()")],
}
MISTAKES = {
    "one_step": [
        ("optimizer.zero_grad()", "", "never cleared"),
        ("optimizer.step()", "", "did not change"),
        ("model(images)", "model(images).softmax(1)", "softmax is applied twice"),
        ("), labels)", "), labels, reduction='sum')", "a sum"),
        ("optimizer.zero_grad()", "return optimizer.step()", "previous step's gradient. Clear it"),
        ("optimizer.step()", "torch.optim.SGD(model.parameters(), 1).step()", "learning rate"),
        ("optimizer.step()", "torch.optim.SGD(model.parameters(), 0.5).step()", "plain SGD only"),
    ],
    "steps_in_an_epoch": [
        ("= 16", "= 15", "drop_last"),
        ("= 16", "= 1000 / 64", "a whole number"),
        ("= 16", "= '16'", "without quotes"),
    ],
    "global_mean": [
        (
            "values.sum()\n    count = torch.tensor(len(values))",
            "values.mean()\n    count = torch.tensor(1)",
            "ranks' means",
        ),
        ("dist.all_reduce(count)", "", "count is each rank's own"),
        ("dist.all_reduce(total)", "", "sum is each rank's own"),
        ("all_reduce(total)", "reduce(total, dst=0)", "Rank 0 has the mean, but another"),
        ("return ", "", "Is `return` missing? Return the mean"),
        ("total / count", "total, count", "as one number"),
        ("total / count", "total / 6", "whose mean is -0.6429"),
        ("total / count", "total // count", "but returned [-1.0, -1.0]"),
        ("values.sum()", "values.abs().sum()", "but returned [1.3571, 1.3571]"),
    ],
    "swap": [
        ("return received", "return mine", "its own tensor"),
        ("return received", "return received + mine", "has the sum"),
        (
            "return received",
            "return received.float()",
            "torch.int32 tensor of shape (2,) came back",
        ),
        ("empty_like(mine)", "empty(3)", "too large for its buffer"),
        ("return received", "return request", "Return the tensor that you received"),
    ],
}
