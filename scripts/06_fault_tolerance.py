"""06 · Fault tolerance: lose a rank, and resume

Exported from 06_fault_tolerance.ipynb: edit that, then run `ddp-tutorial export`.
"""

import argparse
import math
import sys

import torch

from ddp_tutorial import UsageError, World, evaluate, fit, load_images, make_model, process_group
from ddp_tutorial.models import input_shape
from ddp_tutorial.training.options import resumable_options


def train(args: argparse.Namespace, world: World) -> None:
    world.print(world)
    train_set = load_images(args.data, "train", shape=input_shape(args.model))
    test_set = load_images(args.data, "test", shape=input_shape(args.model))
    world.print(f"Data: {args.data}, {len(train_set)} training images")
    global_batch = args.global_batch_size or args.batch_size * world.size
    my_share = len(range(world.rank, global_batch, world.size))

    torch.manual_seed(args.seed)
    model = make_model(args.model, classes=len(train_set.classes))
    model.to(world.device, memory_format=torch.channels_last)  # Faster convolutions.
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, fused=True)
    # A tenth less in each epoch, whatever total_epochs is, so that a finished run can be extended.
    decay = 0.9 ** (1 / math.ceil(len(train_set) / global_batch))
    fit(
        model,
        train_set,
        optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, decay),
        epochs=args.total_epochs,
        global_batch_size=global_batch,
        seed=args.seed,
        precision=args.precision,
        num_workers=args.num_workers,
        drop_last=args.drop_last,
        out=args.out,
        save_every=args.save_every,
        save_every_steps=args.save_every_steps,
        on_epoch=lambda n, result: world.print(f"Epoch {n} | Batchsize: {my_share} | {result}"),
    )

    score = evaluate(model, test_set)
    if world.rank == 0:
        world.print(f"Saved {args.out / 'snapshot.pt'}")
        print(f"Test accuracy: {score}")


def main(argv: list[str] | None = None) -> None:
    parser = resumable_options("06_fault_tolerance")
    parser.add_flag("--drop_last", action="store_true", help="skip an epoch's short last batch")
    args = parser.parse_args(argv)
    with process_group(device=args.device) as world:
        train(args, world)


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(2)
