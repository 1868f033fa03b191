"""01 · One GPU: the training loop

Exported from 01_single_gpu.ipynb: edit that, then run `ddp-tutorial export`.
"""

import argparse
import sys

import torch
from torch.utils.data import DataLoader

from ddp_tutorial import UsageError, World, load_images, make_model, train_epoch
from ddp_tutorial import evaluate as evaluate_model
from ddp_tutorial.models import input_shape
from ddp_tutorial.training.files import checkpoint_path, save_checkpoint
from ddp_tutorial.training.options import training_options
from ddp_tutorial.world import single_process


def load_datasets(args: argparse.Namespace, world: World) -> tuple:
    shape = input_shape(args.model)
    train_set = load_images(args.data, "train", shape=shape)
    test_set = load_images(args.data, "test", shape=shape)
    world.print(f"Data: {args.data}, {len(train_set)} training images")
    return train_set, test_set


def run_training(args: argparse.Namespace, world: World) -> None:
    world.print(world)
    train_set, test_set = load_datasets(args, world)
    path = checkpoint_path(args.out, "01_single_gpu")

    torch.manual_seed(args.seed)
    model = make_model(args.model, classes=len(train_set.classes)).to(world.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    loader = DataLoader(train_set, batch_size=args.batch_size, shuffle=True)

    for epoch in range(args.total_epochs):
        result = train_epoch(model, loader, optimizer, world.device)
        world.print(f"Epoch {epoch} | Batchsize: {args.batch_size} | {result}")
        save_now = (epoch + 1) % args.save_every == 0 or epoch + 1 == args.total_epochs
        if save_now:
            save_checkpoint(model, path)
            world.print(f"Saved {path}")

    evaluation = evaluate_model(model, test_set)
    print(f"Test accuracy: {evaluation}")


def main(argv: list[str] | None = None) -> None:
    args = training_options().parse_args(argv)
    run_training(args, single_process(args.device))


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(2)
