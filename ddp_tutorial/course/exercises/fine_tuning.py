"""Graders for lesson 17."""

from collections.abc import Callable

import torch

from ddp_tutorial.course.exercises.grading import (
    compare,
    grader,
    on_one_rank,
    on_ranks,
    require,
    short_repr,
)
from ddp_tutorial.course.exercises.results import numbers_from
from ddp_tutorial.world import World

IGNORE_INDEX = -100
# The kinds of token in a chat, and the feedback if one has the wrong label.
LABEL_FEEDBACK = {
    "question": "The user's tokens must have the label -100.",
    "assistant": "The chat program writes the assistant token, so its label must be -100.",
    "answer": "Each token of every answer must have its own id as its label.",
    "answer's end": "An answer's end token needs a label, or the model will never learn to stop.",
    "question's end": "The end token of a user's message must have the label -100.",
    "padding": "The padding must have the label -100, although it has the end token's id.",
}


def tokenized_chat(
    turns: list[tuple[int, int]], padding: int, assistant_id: int, end_id: int
) -> tuple[list[int], list[str]]:
    """Return a chat's token ids, and each one's kind. A turn is the lengths of its two messages."""
    kinds = []
    for question, answer in turns:
        kinds += ["question"] * question + ["question's end"]
        kinds += ["assistant"] + ["answer"] * answer + ["answer's end"]
    kinds += ["padding"] * padding
    special_ids = dict.fromkeys(("question's end", "answer's end", "padding"), end_id)
    special_ids["assistant"] = assistant_id
    return [special_ids.get(kind, 10 + position) for position, kind in enumerate(kinds)], kinds


@grader
def assistant_labels(answer: Callable) -> str:
    def check_chat(turns: list[tuple[int, int]], padding: int, assistant: int, end: int) -> None:
        ids, kinds = tokenized_chat(turns, padding, assistant, end)
        input_ids = torch.tensor(ids)
        labels = numbers_from(answer(input_ids, assistant, end), "one label for each token")
        require(
            input_ids.tolist() == ids,
            "You overwrote `input_ids`, which the model still has to read. Start from a clone().",
        )
        require(
            len(labels) == len(ids),
            f"The chat has {len(ids)} tokens, but you returned {len(labels)} labels.",
        )
        expected = [
            token if kind in ("answer", "answer's end") else IGNORE_INDEX
            for token, kind in zip(ids, kinds)
        ]
        require(
            labels[:-1] != expected[1:],
            "Your labels are shifted by one position. Leave that to compute_loss.",
        )
        for position, kind in enumerate(kinds):
            require(
                labels[position] == expected[position],
                f"{LABEL_FEEDBACK[kind]} In {ids}, with assistant_id={assistant} and end_id={end}, "
                f"position {position} should get {expected[position]}, not {labels[position]:g}.",
            )

    def run(_: World) -> None:
        check_chat([(2, 2)], padding=0, assistant=2, end=0)
        check_chat([(2, 1)], padding=3, assistant=2, end=0)
        check_chat([(2, 3), (3, 1), (2, 2)], padding=2, assistant=5, end=7)

    on_one_rank(run)
    return "The model will learn every answer, and where each one ends."


@grader
def loss_weights(answer: Callable) -> str:
    def run(world: World, counts: list[list[int]]) -> list[float]:
        local_counts = counts[world.rank]
        weights = numbers_from(answer(list(local_counts)), "one weight for each micro-batch")
        require(
            len(weights) == len(local_counts),
            f"You returned {len(weights)} weights for {len(local_counts)} micro-batches.",
        )
        return weights

    for counts in ([[10, 90], [5, 15], [50, 30]], [[1, 2, 7], [40, 20, 10]]):
        table = torch.tensor(counts, dtype=torch.float64)
        world_size, accumulate = table.shape
        expected = table * world_size / table.sum()
        compare(
            on_ranks(run, counts, ranks=world_size),
            expected,
            (
                table / table.sum(dim=1, keepdim=True),
                "Each rank divided by its own label count, so DDP still takes a mean of means "
                "over the ranks. Divide by the count on all ranks.",
            ),
            (
                table * world_size / table.sum(dim=1, keepdim=True),
                "Each rank counted only its own labels. All-reduce the count.",
            ),
            (
                expected / world_size,
                "The weights add up to 1 over all ranks, but DDP then divides the gradient by the "
                "world size. Undo that.",
            ),
            (
                expected / accumulate,
                "Do not divide by the number of micro-batches. The global count covers them all.",
            ),
            (
                expected / table,
                "Those weights suit a summed loss, but this model returns a mean.",
            ),
            (
                torch.full_like(table, 1 / accumulate),
                "Equal weights give the mean of means. More labels must get more weight.",
            ),
            otherwise=f"With the counts {counts} on {world_size} ranks, the weights should be "
            f"{short_repr(expected)}, but the ranks returned {{got}}.",
        )
    return "Every label counts equally, however the global batch is split."
