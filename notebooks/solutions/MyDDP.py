from contextlib import contextmanager

import torch
import torch.distributed as dist


class MyDDP(torch.nn.Module):
    """Every parameter that is not frozen must get a gradient in every pass, as in torch's."""

    def __init__(self, module, bucket_size):
        super().__init__()
        self.module, self.is_syncing = module, True
        for tensor in [*module.parameters(), *module.buffers()]:
            dist.broadcast(tensor.detach(), src=0)

        # parameters() gives a tied weight once, and its hook runs once, after its last use.
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        weights.reverse()  # Roughly the order in which their gradients come.
        starts = range(0, len(weights), bucket_size)
        self.buckets = [weights[start : start + bucket_size] for start in starts]
        self.ready, self.sent = set(), []
        for weight in weights:
            weight.register_post_accumulate_grad_hook(self.gradient_is_ready)

    def forward(self, *args, **options):
        return self.module(*args, **options)

    def gradient_is_ready(self, weight):
        if not self.is_syncing:
            return
        self.ready.add(weight)
        for bucket in self.buckets[len(self.sent) :]:
            if not self.ready.issuperset(bucket):
                return  # Later buckets wait too, so that all ranks send in one order.
            packed = torch.cat([member.grad.flatten() for member in bucket])
            self.sent.append((packed, dist.all_reduce(packed, async_op=True)))
        self.finish()

    def finish(self):
        for bucket, (packed, sending) in zip(self.buckets, self.sent):
            sending.wait()
            means = packed / dist.get_world_size()
            for weight, mean in zip(bucket, means.split([weight.numel() for weight in bucket])):
                weight.grad.copy_(mean.view_as(weight))
        self.ready, self.sent = set(), []

    @contextmanager
    def no_sync(self):
        self.is_syncing = False
        try:
            yield
        finally:
            self.is_syncing = True
