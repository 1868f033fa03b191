from contextlib import contextmanager

import torch
import torch.distributed as dist


class MyDDP(torch.nn.Module):
    """As in torch's DDP, every trainable parameter must get a gradient in every backward pass."""

    def __init__(self, module, bucket_size):
        super().__init__()
        self.module = module
        self.sync_gradients = True
        for tensor in [*module.parameters(), *module.buffers()]:
            dist.broadcast(tensor.detach(), src=0)

        # parameters() yields a tied weight once, and its hook runs once, after its last use.
        params = [param for param in module.parameters() if param.requires_grad]
        params.reverse()  # This is roughly the order in which their gradients become ready.
        starts = range(0, len(params), bucket_size)
        self.buckets = [params[start : start + bucket_size] for start in starts]
        self.ready = set()  # The parameters whose gradients are ready in this backward pass.
        self.started = []  # A (flat gradients, work handle) pair for each all-reduce so far.
        for param in params:
            param.register_post_accumulate_grad_hook(self.on_gradient_ready)

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def on_gradient_ready(self, param):
        if not self.sync_gradients:
            return
        self.ready.add(param)
        for bucket in self.buckets[len(self.started) :]:
            if not self.ready.issuperset(bucket):
                return  # Later buckets wait too, so that all ranks use the same order.
            flat = torch.cat([member.grad.flatten() for member in bucket])
            work = dist.all_reduce(flat, async_op=True)
            self.started.append((flat, work))
        self.finish_backward()

    def finish_backward(self):
        for bucket, (flat, work) in zip(self.buckets, self.started):
            work.wait()
            flat /= dist.get_world_size()
            sizes = [param.numel() for param in bucket]
            for param, mean in zip(bucket, flat.split(sizes)):
                param.grad.copy_(mean.view_as(param))
        self.ready.clear()
        self.started.clear()

    @contextmanager
    def no_sync(self):
        self.sync_gradients = False
        try:
            yield
        finally:
            self.sync_gradients = True
