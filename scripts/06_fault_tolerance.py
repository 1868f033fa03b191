"""06 · Fault tolerance: lose a rank, and resume

Exported from 06_fault_tolerance.ipynb: edit that, then run `ddp-tutorial export`.
"""

import argparse
import math
import sys

import torch

from ddp_tutorial import UsageError, World, fit, load_images, make_model, process_group
from ddp_tutorial import evaluate as evaluate_model
from ddp_tutorial.models import input_shape
from ddp_tutorial.training.options import resumable_options


def load_datasets(args: argparse.Namespace, world: World) -> tuple:
    train_set = load_images(args.data, "train", shape=input_shape(args.model))
    test_set = load_images(args.data, "test", shape=input_shape(args.model))
    world.print(f"Data: {args.data}, {len(train_set)} training images")
    return train_set, test_set


def run_training(args: argparse.Namespace, world: World) -> None:
    world.print(world)
    train_set, test_set = load_datasets(args, world)
    global_batch_size = args.global_batch_size or args.batch_size * world.size
    local_batch_size = len(range(world.rank, global_batch_size, world.size))

    torch.manual_seed(args.seed)
    model = make_model(args.model, classes=len(train_set.classes))
    model.to(world.device, memory_format=torch.channels_last)  # Convolutions are faster this way.
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, fused=True)
    # Decay by 10% per epoch. This does not depend on total_epochs, so a run can be extended.
    steps_per_epoch = math.ceil(len(train_set) / global_batch_size)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9 ** (1 / steps_per_epoch))

    def print_epoch(epoch: int, result: object) -> None:
        world.print(f"Epoch {epoch} | Batchsize: {local_batch_size} | {result}")

    fit(
        model,
        train_set,
        optimizer,
        scheduler=scheduler,
        epochs=args.total_epochs,
        global_batch_size=global_batch_size,
        seed=args.seed,
        precision=args.precision,
        num_workers=args.num_workers,
        drop_last=args.drop_last,
        out=args.out,  # Resume from the snapshot in this folder, and save new ones there.
        save_every=args.save_every,
        save_every_steps=args.save_every_steps,
        on_epoch=print_epoch,
    )

    test_result = evaluate_model(model, test_set)
    if world.rank == 0:
        world.print(f"Saved {args.out / 'snapshot.pt'}")
        print(f"Test accuracy: {test_result}")


def main(argv: list[str] | None = None) -> None:
    parser = resumable_options("06_fault_tolerance")
    parser.add_flag("--drop_last", action="store_true", help="skip an epoch's short last batch")
    args = parser.parse_args(argv)
    with process_group(device=args.device) as world:
        run_training(args, world)


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(2)
