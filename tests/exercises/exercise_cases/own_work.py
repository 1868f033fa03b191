"""Lessons 14 to 16: an alternative answer to each exercise, and edits of its solution."""

import torch
import torch.distributed as dist

from support.exercises import all_gather_object


def one_goes_first(load):
    for turn in range(dist.get_world_size()):
        if turn == dist.get_rank():
            data = load()
        dist.all_reduce(torch.zeros(1))
    return data


def confusion_matrix(predictions, labels, classes):
    matrix = torch.zeros(classes, classes)
    for pairs in all_gather_object(list(zip(labels.tolist(), predictions.tolist()))):
        for label, prediction in pairs:
            matrix[label, prediction] += 1
    return matrix


def finish_step(model, optimizer, scaler, max_norm):
    torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm * scaler.get_scale())
    scaler.step(optimizer)
    scaler.update()


def perplexity(token_losses):
    return torch.cat(all_gather_object(token_losses)).mean().exp()


steps_until_decayed = 150.0


def bare_weights(checkpoint):
    weights = checkpoint["state_dict"] if "state_dict" in checkpoint else checkpoint  # noqa: SIM401
    return {
        name.removeprefix("module.").removeprefix("_orig_mod.").removeprefix("module."): tensor
        for name, tensor in weights.items()
    }


WAIT_UNLESS_FIRST = "    if dist.get_rank() > 0:\n        dist.barrier()\n"
BODY = (
    WAIT_UNLESS_FIRST + "    data = load()\n    if dist.get_rank() == 0:\n        dist.barrier()\n"
)
LOAD_TWICE = """
    if dist.get_rank() == 0:
        load()
    dist.barrier()
    data = load()
"""
SLEEP = """
    import time
    time.sleep(0.6 if dist.get_rank() > 0 else 0)
    data = load()
"""
ALSO_RIGHT = {
    "one_goes_first": [(BODY, LOAD_TWICE)],
    "confusion_matrix": [
        ("view(classes, classes)", "view(classes, classes).tolist()"),
        ("view(classes, classes)", "view(classes, classes).numpy()"),
    ],
}
MISTAKES = {
    "one_goes_first": [
        (BODY, SLEEP, "A sleep is not enough"),
        (BODY, "    dist.barrier()" + SLEEP, "A sleep is not enough"),
        ("dist.barrier()", "pass", "before rank 0 has finished"),
        ("= load()", "= load() if dist.get_rank() == 0 else None", "Rank 1 never called"),
        ("dist.get_rank() == 0", "False", "waiting for a rank that had already stopped"),
        ("return data", "", "return what load() returned"),
    ],
    "confusion_matrix": [
        ("dist.all_reduce(counts)", "", "only its own"),
        ("labels * classes + predictions", "predictions * classes + labels", "swapped"),
        (".view(classes, classes)", "", "a flat vector"),
        ("    dist.all", "    counts.clamp_(max=1)\n    dist.all", "counted once"),
    ],
    "finish_step": [
        ("scaler.unscale_(optimizer)", "", "before unscaling"),
        ("scaler.step(optimizer)", "optimizer.step()", "overflow"),
        ("scaler.step(optimizer)", "", "did not change"),
        ("scaler.update()", "", "not updated"),
        ("(), max_norm)", "(), 1.0)", "not clipped"),
    ],
    "perplexity": [
        ("dist.all_reduce(totals)", "", "its own tokens"),
        ("math.exp(loss_sum / tokens)", "loss_sum / tokens", "mean loss"),
        ("sum().item(), len(token_losses)", "mean().item(), 1", "mean of means"),
        ("sum().item()", "mean().item() * len(token_losses)", "mean of an empty tensor"),
        ("math.exp(", "2 ** (", "the base is e"),
    ],
    "steps_until_decayed": [
        ("1200 // (2 * 4)", "1200", "plain PyTorch"),
        ("(2 * 4)", "4", "two nodes"),
    ],
    "bare_weights": [
        ("^(", "(", "'attention_module.bias' should become"),
        (")+", ")", "'_orig_mod.module.head.weight' should become"),
        ('checkpoint.get("state_dict", checkpoint)', "checkpoint", "under `state_dict`"),
    ],
}
