import torch
import torch.distributed as dist


def confusion_matrix(predictions, labels, classes):
    flat_indices = labels * classes + predictions
    counts = torch.bincount(flat_indices, minlength=classes * classes)
    dist.all_reduce(counts)
    return counts.view(classes, classes)
