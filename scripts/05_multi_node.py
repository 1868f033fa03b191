"""05 · Many nodes: finding each other

Exported from 05_multi_node.ipynb: edit that, then run `ddp-tutorial export`.
"""

import argparse
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ddp_tutorial import UsageError, World, load_images, make_model, process_group, train_epoch
from ddp_tutorial import evaluate as evaluate_model
from ddp_tutorial.models import input_shape
from ddp_tutorial.training.files import checkpoint_path, save_checkpoint
from ddp_tutorial.training.options import training_options
from ddp_tutorial.world import on_rank_0


def require_same_job(args: argparse.Namespace, **sizes: int) -> None:
    """Raise an error on every rank if the nodes were given different settings or data."""
    names = ("total_epochs", "batch_size", "lr", "seed", "model")
    local_settings = {name: getattr(args, name) for name in names} | sizes
    all_settings = [{}] * dist.get_world_size()
    dist.all_gather_object(all_settings, local_settings)
    for rank, settings in enumerate(all_settings):
        for name, value in all_settings[0].items():
            if settings[name] != value:
                raise UsageError(
                    f"{name} is {value} on rank 0 but {settings[name]} on rank {rank}. "
                    "Give every node the same arguments and the same data."
                )


def load_datasets(args: argparse.Namespace, world: World) -> tuple:
    shape = input_shape(args.model)
    train_set = load_images(args.data, "train", shape=shape)
    test_set = load_images(args.data, "test", shape=shape)
    world.print(f"Data: {args.data}, {len(train_set)} training images")
    return train_set, test_set


def run_training(args: argparse.Namespace, world: World) -> None:
    world.print(world)
    train_set, test_set = load_datasets(args, world)
    require_same_job(args, training_images=len(train_set), test_images=len(test_set))
    path = on_rank_0(lambda: checkpoint_path(args.out, "05_multi_node"))

    torch.manual_seed(args.seed)
    model = make_model(args.model, classes=len(train_set.classes)).to(world.device)
    ddp_model = DistributedDataParallel(model)
    torch.manual_seed(args.seed + 1 + world.rank)  # Each rank needs its own dropout masks.
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    sampler = DistributedSampler(train_set, seed=args.seed)
    loader = DataLoader(train_set, batch_size=args.batch_size, sampler=sampler)

    for epoch in range(args.total_epochs):
        sampler.set_epoch(epoch)
        result = train_epoch(ddp_model, loader, optimizer, world.device)
        world.print(f"Epoch {epoch} | Batchsize: {args.batch_size} | {result}")
        save_now = (epoch + 1) % args.save_every == 0 or epoch + 1 == args.total_epochs
        if save_now and world.rank == 0:
            save_checkpoint(model, path)
            world.print(f"Saved {path}")

    evaluation = evaluate_model(model, test_set)
    if world.rank == 0:
        print(f"Test accuracy: {evaluation}")


def main(argv: list[str] | None = None) -> None:
    args = training_options().parse_args(argv)
    with process_group(device=args.device) as world:
        run_training(args, world)


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(2)
