"""A helper for the alternative answers in tests/exercises/exercise_cases/."""

import torch.distributed as dist


def all_gather_object(value):
    """Return a list of every rank's `value`."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered
