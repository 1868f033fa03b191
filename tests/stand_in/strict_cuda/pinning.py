"""Tags the CPU tensors that would be in pinned memory, so that `is_pinned` tells the truth."""

from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddp_tutorial.instrumenting.patching import intercept
from strict_cuda.devices import storage_of, tensors_in


def track_pinned_memory():
    @intercept(Tensor, "is_pinned")
    def is_pinned(original, tensor):
        return getattr(storage_of(tensor), "pinned", False)

    @intercept(_BaseDataLoaderIter, "__init__")
    def start_loading(original, iterator, loader):
        original(iterator, loader)
        iterator.would_pin = loader.pin_memory

    @intercept(_BaseDataLoaderIter, "__next__")
    def next_batch(original, iterator):
        batch = original(iterator)
        if iterator.would_pin:
            for tensor in tensors_in(batch):
                storage_of(tensor).pinned = True
        return batch
