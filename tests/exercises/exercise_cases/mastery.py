"""Lessons 11 to 13: an alternative answer to each exercise, and edits of its solution."""

import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

from support.exercises import all_gather_object


def throughput(my_samples, my_seconds):
    return sum(all_gather_object(my_samples)) / max(all_gather_object(my_seconds))


def accumulate_quietly(model, micro_batches):
    """Everything runs under no_sync(), followed by one manual all-reduce."""
    with model.no_sync():
        for micro_batch in micro_batches:
            model(micro_batch).square().mean().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    flat = parameters_to_vector(gradients)
    dist.all_reduce(flat)
    flat /= len(micro_batches) * dist.get_world_size()
    for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients])):
        gradient.copy_(part.view_as(gradient))


def replicas_agree(model):
    differences = torch.zeros(1)
    for parameter in model.parameters():
        on_rank_0 = torch.zeros(parameter.shape).copy_(parameter.detach())
        dist.broadcast(on_rank_0, src=0)
        differences += not torch.allclose(on_rank_0, parameter)
    dist.all_reduce(differences)
    return differences == 0


def loss_for_backward(token_losses):
    counts = all_gather_object(len(token_losses))
    mean_count = sum(counts) / len(counts)
    return token_losses @ torch.full((len(token_losses),), 1 / mean_count)


def my_slice_of_the_mean(gradient):
    world_size = dist.get_world_size()
    gradient /= world_size
    dist.all_reduce(gradient)
    return gradient.view(world_size, -1)[dist.get_rank()]


def whole_from_slices(my_slice):
    whole = torch.zeros(dist.get_world_size(), len(my_slice))
    whole[dist.get_rank()] = my_slice
    dist.all_reduce(whole)
    return whole.flatten()


SIZE = "dist.get_world_size()"
ALSO_RIGHT = {
    "my_slice_of_the_mean": [(f"my_slice / {SIZE}", f"(my_slice / {SIZE}).tolist()")],
    "whole_from_slices": [("torch.cat(slices)", "torch.cat(slices).numpy()")],
}
MISTAKES = {
    "throughput": [
        ("MAX", "SUM", "run in parallel"),
        ("dist.all_reduce(samples)", "", "one rank's samples"),
        ("dist.all_reduce(samples)", f"samples *= {SIZE}", "different numbers of samples"),
        ("(samples / seconds)", "(samples // seconds)", "returned [134.0, 134.0]"),
    ],
    "accumulate_quietly": [
        ("with model.no_sync():", "if True:", "4 all-reduces"),
        (" / len(micro_batches)", "", "4 times too large"),
        ("len(micro_batches)", "4", "You divide by 4"),
        ("len(micro_batches)", "model.process_group.size()", "You divide by the world size"),
        (
            "len(micro_batches)",
            "len(micro_batches) / model.process_group.size()",
            "DDP already divides",
        ),
        (
            "forward_and_backward(micro_batches[-1])",
            "    forward_and_backward(micro_batches[-1])",
            "Nothing was all-reduced",
        ),
        ("micro_batches[:-1]", "micro_batches", "not the whole batch's gradient"),
        (
            "    with ",
            "    import torch; micro_batches = [torch.cat(micro_batches)]\n    with ",
            "You concatenated",
        ),
    ],
    "replicas_agree": [
        (
            "in model.parameters()]",
            "in model.parameters()][:1]",
            "last weight, and no rank noticed",
        ),
        ("in model.parameters()]", "in model.parameters()][1:]", "first weight, and no rank"),
        ("in model.parameters()])", "in model.parameters()]).sum().round(decimals=3)", "same sum"),
        ("dist.all_reduce(minimum, op=dist.ReduceOp.MIN)", "", "All must return the same"),
        ("MAX", "SUM", "The replicas were in sync"),
        ("    return", "    dist.broadcast(model[2].bias.data, 0)\n    return", "overwrote"),
    ],
    "loss_for_backward": [
        (f" * {SIZE}", "", "too small"),
        (f".sum() * {SIZE} / total_tokens", ".mean()", "mean of means"),
        (f"{SIZE} / total_tokens", "3 / total_tokens", "multiply by 3, but this check ran on 2"),
        (f"{SIZE} / total_tokens", "5 / total_tokens", "On 3 ranks"),
        (f" * {SIZE} / total_tokens", "", "a sum over tokens"),
        (".sum()", "", "Return one number"),
        (".sum()", ".sum().item()", "without item()"),
    ],
    "my_slice_of_the_mean": [
        (f"my_slice / {SIZE}", "my_slice", "slices of the sum"),
        (f"my_slice / {SIZE}", "chunks[dist.get_rank()]", "never communicated"),
        (f"my_slice / {SIZE}", "my_slice / 3", "Cut into 2 equal slices"),
        (f"my_slice / {SIZE}", "chunks", "slice r belongs to rank r"),
    ],
    "whole_from_slices": [
        ("torch.cat", "torch.stack", "in separate rows"),
        (f" for _ in range({SIZE})]", f"] * {SIZE}", "the same buffer"),
        (f"range({SIZE})", "range(3)", "Your code failed on 2 ranks"),
        ("torch.cat(slices)", "slices", "Join them with torch.cat"),
        ("torch.cat(slices)", "torch.cat(slices).sort().values", "The slices are"),
        ("torch.cat(slices)", "torch.arange(6.0)", "returned [0.0, 1.0,"),
    ],
}
