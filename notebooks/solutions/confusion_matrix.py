import torch
import torch.distributed as dist


def confusion_matrix(predictions, labels, classes):
    counts = torch.bincount(labels * classes + predictions, minlength=classes * classes)
    dist.all_reduce(counts)
    return counts.view(classes, classes)
