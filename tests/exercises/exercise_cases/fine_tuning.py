"""Lesson 17: an alternative answer to each exercise, and edits of its solution."""

import torch

from support.exercises import all_gather_object


def assistant_labels(input_ids, assistant_id, end_id):
    ids = input_ids.tolist()
    labels = torch.full_like(input_ids, -100)
    for start in (input_ids == assistant_id).nonzero().flatten().tolist():
        answer = slice(start + 1, ids.index(end_id, start) + 1)
        labels[answer] = input_ids[answer]
    return labels.numpy()


def loss_weights(label_counts):
    totals = torch.tensor(all_gather_object(sum(label_counts)), dtype=torch.float32)
    return torch.tensor(label_counts) / totals.mean()


ALSO_RIGHT = {
    "assistant_labels": [("torch.tensor(labels)", "labels")],
    "loss_weights": [("total.item()", "total")],
}

MISTAKES = {
    "assistant_labels": [
        ("if in_answer else", "if in_answer and token != end_id else", "never learn to stop"),
        ("if in_answer else", "if in_answer or token == end_id else", "a user's message"),
        ("if in_answer else", "if in_answer or token == assistant_id else", "assistant token"),
        ("if in_answer else", "if True else", "The user's tokens"),
        ("elif token == end_id", "elif False", "The padding"),
        ("in_answer = True", "in_answer = max(labels) < 0", "every answer"),
        ("token == assistant_id", "token == 2", "assistant_id=5"),
        ("tensor(labels)", "tensor(labels[1:] + [-100])", "shifted"),
        ("tensor(labels)", "tensor(labels[1:])", "you returned 6 labels"),
        ("torch.tensor(labels)", "input_ids.copy_(torch.tensor(labels))", "overwrote `input_ids`"),
    ],
    "loss_weights": [
        ("dist.all_reduce(total)", "", "only its own labels"),
        (" * dist.get_world_size()", "", "Undo that"),
        ("dist.get_world_size() / total.item()", "1 / sum(label_counts)", "over the ranks"),
        ("total.item()", "total.item() / len(label_counts)", "number of micro-batches"),
        ("[count * ", "[", "a summed loss"),
        ("count * dist.get_world_size() / total.item()", "1 / len(label_counts)", "Equal weights"),
        ("dist.get_world_size()", "3", "on 2 ranks"),
        ("in label_counts]", "in label_counts[:1]]", "1 weights for 2"),
    ],
}
