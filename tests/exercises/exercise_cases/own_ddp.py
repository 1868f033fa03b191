"""Lesson 11's DDP class: an alternative answer, and edits of its solution."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector


class MyDDP(torch.nn.Module):
    """Counts down each bucket's gradients, reads no_sync in forward, and finishes in a callback."""

    def __init__(self, module, bucket_size):
        super().__init__()
        self.module = module
        self.skip_sync = False
        state = [module.state_dict()]
        dist.broadcast_object_list(state)
        module.load_state_dict(state[0])
        params = [param for param in module.parameters() if param.requires_grad][::-1]
        self.buckets = [params[n : n + bucket_size] for n in range(0, len(params), bucket_size)]
        for index, param in enumerate(params):
            bucket = index // bucket_size
            param.register_post_accumulate_grad_hook(
                lambda _, bucket=bucket: self.on_gradient_ready(bucket)
            )

    def forward(self, inputs):
        self.missing = None if self.skip_sync else [len(bucket) for bucket in self.buckets]
        self.futures = []
        return self.module(inputs)

    def on_gradient_ready(self, bucket):
        if self.missing is None:
            return
        self.missing[bucket] -= 1
        while len(self.futures) < len(self.buckets) and not self.missing[len(self.futures)]:
            vector = parameters_to_vector(param.grad for param in self.buckets[len(self.futures)])
            vector /= dist.get_world_size()
            self.futures.append(dist.all_reduce(vector, async_op=True).get_future())
        if not any(self.missing):
            torch.autograd.Variable._execution_engine.queue_callback(self.finish_backward)

    def finish_backward(self):
        for bucket, future in zip(self.buckets, self.futures):
            grads = future.wait()[0].split([param.numel() for param in bucket])
            for param, grad in zip(bucket, grads):
                param.grad = grad.view_as(param).clone()

    @contextmanager
    def no_sync(self):
        self.skip_sync = True
        yield
        self.skip_sync = False


# Fills the buckets in the order in which gradients arrive, which can differ between ranks.
IN_ARRIVAL_ORDER = """
        self.order = [*getattr(self, "order", [])[: len(self.ready)], param]
        rest = [member for b in self.buckets for member in b if member not in set(self.order)]
        params = iter(self.order + rest)
        self.buckets = [[next(params) for _ in bucket] for bucket in self.buckets]
        self.ready.add(param)"""
# The buckets are fixed, but each is sent as soon as it is full, even if an earlier one is not.
SENT_WHEN_FULL = """
        self.ready.add(param)
        sent = len(self.started)
        self.buckets[sent:] = sorted(self.buckets[sent:], key=lambda b: not self.ready >= set(b))"""
MISTAKES = {
    "MyDDP": [
        (", *module.buffers()]", "]", "Not every rank has rank 0's `statistics`"),
        ("dist.broadcast(", "tensor.requires_grad and dist.broadcast(", "frozen or not"),
        ("return self.module(", "self.module(", "Is `return` missing?"),
        ("flat /= dist.get_world_size()", "pass", "1 of 4 stages pass. Stage 2"),
        ("self.finish_backward()", "pass", "after backward pass 1 differ"),
        ("self.started.clear()", "self.sync_gradients = False", "pass 2"),
        ("len(params), bucket_size", "len(params) - bucket_size + 1, bucket_size", "made 3"),
        ("\n        self.ready.add(param)", IN_ARRIVAL_ORDER, "different order on rank 1"),
        ("\n        self.ready.add(param)", SENT_WHEN_FULL, "hold a full bucket back"),
        ("dist.get_world_size()", "3", "by 3, but this check ran on 2 ranks"),
        ("self.module", "self.net", "as `self.module`"),
        ("work.wait()", "work.await_()", "Stage 2, gradient hooks: Your code failed on 3 ranks"),
        ("    @contextmanager\n", "", "Stage 4, no_sync: no_sync() must return"),
        ("params.reverse()", "", "No all-reduce had started"),
        ("async_op=True)", "async_op=True); work.wait()", "backward() blocked"),
        (
            "self.sync_gradients = False",
            "pass",
            "3 of 4 stages pass. Stage 4, no_sync: 6 all-reduces",
        ),
        ("            self.sync_gradients = True", "            pass", "It made 0"),
    ]
}
