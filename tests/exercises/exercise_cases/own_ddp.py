"""Lesson 11's DDP class: a second right answer, and edits of its solution."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector


class MyDDP(torch.nn.Module):
    """It counts gradients down, decides in forward, and has autograd call it at the end."""

    def __init__(self, module, bucket_size):
        super().__init__()
        self.inner, self.quiet = module, False
        state = [module.state_dict()]
        dist.broadcast_object_list(state)
        module.load_state_dict(state[0])
        weights = [weight for weight in module.parameters() if weight.requires_grad][::-1]
        self.groups = [weights[n : n + bucket_size] for n in range(0, len(weights), bucket_size)]
        for number, weight in enumerate(weights):
            group = number // bucket_size
            weight.register_post_accumulate_grad_hook(lambda _, group=group: self.count(group))

    def forward(self, inputs):
        self.missing = None if self.quiet else [len(group) for group in self.groups]
        self.flights = []
        return self.inner(inputs)

    def count(self, group):
        if self.missing is None:
            return
        self.missing[group] -= 1
        while len(self.flights) < len(self.groups) and not self.missing[len(self.flights)]:
            vector = parameters_to_vector(w.grad for w in self.groups[len(self.flights)])
            vector /= dist.get_world_size()
            self.flights.append(dist.all_reduce(vector, async_op=True).get_future())
        if not any(self.missing):
            torch.autograd.Variable._execution_engine.queue_callback(self.land)

    def land(self):
        for group, flight in zip(self.groups, self.flights):
            pieces = flight.wait()[0].split([weight.numel() for weight in group])
            for weight, piece in zip(group, pieces):
                weight.grad = piece.view_as(weight).clone()

    @contextmanager
    def no_sync(self):
        self.quiet = True
        yield
        self.quiet = False


AS_THEY_COME = """
        self.order = [*getattr(self, "order", [])[: len(self.ready)], weight]
        places = iter(self.order + [w for b in self.buckets for w in b if w not in {*self.order}])
        self.buckets = [[next(places) for _ in bucket] for bucket in self.buckets]
        self.ready.add(weight)"""
WAIT = "async_op=True)))\n            self.sent[-1][1].wait()"
MISTAKES = {
    "MyDDP": [
        (", *module.buffers()]", "]", "Stage 1, the same start: Not every rank has rank 0's `stat"),
        ("dist.broadcast(", "tensor.requires_grad and dist.broadcast(", "Frozen parameters"),
        ("return self.module(", "self.module(", "Is `return` missing?"),
        ("packed / dist.get_world_size()", "packed", "1 of 4 stages pass. Stage 2, hooks: The gra"),
        ("self.finish()", "pass", "after backward pass 1 are not torch's"),
        (
            "(weight))\n        self.ready, self.sent = set(), []",
            "(weight))\n        self.is_syncing = False",
            "pass 2",
        ),
        ("len(weights), bucket_size", "len(weights) - bucket_size + 1, bucket_size", "made 3"),
        ("\n        self.ready.add(weight)", AS_THEY_COME, "another order on rank 1"),
        ("weights.reverse()", "", "Nothing was sent before"),
        ("async_op=True)))", WAIT, "stood still"),
        ("self.is_syncing = False", "pass", "3 of 4 stages pass. Stage 4, no_sync: 6 all-reduces"),
        ("            self.is_syncing = True", "            pass", "It made 0"),
    ]
}
