"""07 · Streaming: data too large to hold

Exported from 07_webdataset.ipynb: edit that, then run `ddp-tutorial export`.
"""

import argparse
import sys
import tempfile

import torch

from ddp_tutorial import (
    UsageError,
    World,
    fit,
    load_images,
    make_model,
    process_group,
    stream_shards,
    write_shards,
)
from ddp_tutorial import evaluate as evaluate_model
from ddp_tutorial.models import input_shape
from ddp_tutorial.training.options import at_least_one, resumable_options


def open_data(args: argparse.Namespace, global_batch_size: int, temp_dir: str) -> tuple:
    """Return the training stream, the test set and the number of classes."""
    shape = input_shape(args.model)
    shards = args.shards or write_shards(load_images(args.data), temp_dir, samples_per_shard=256)
    train_stream = stream_shards(
        shards,
        global_batch_size=global_batch_size,
        num_workers=args.num_workers,
        shape=shape,
        seed=args.seed,
        index=args.index,
        resample_steps=args.resample_steps,
    )
    if args.test_shards:
        test_stream = stream_shards(
            args.test_shards,
            global_batch_size=global_batch_size,
            num_workers=args.num_workers,
            shape=shape,
        )
        return train_stream, test_stream, args.classes or 10
    test_set = load_images(args.data, "test", shape=shape)
    return train_stream, test_set, args.classes or len(test_set.classes)


def run_training(args: argparse.Namespace, world: World, temp_dir: str) -> None:
    world.print(world)
    global_batch_size = args.global_batch_size or args.batch_size * world.size
    local_batch_size = len(range(world.rank, global_batch_size, world.size))
    train_stream, test_set, num_classes = open_data(args, global_batch_size, temp_dir)
    train_source = train_stream if args.shards else args.data
    test_source = test_set if args.test_shards else args.data
    world.print(f"Data: {train_source}, tested on {test_source}")

    torch.manual_seed(args.seed)
    model = make_model(args.model, classes=num_classes)
    model.to(world.device, memory_format=torch.channels_last)  # Convolutions are faster this way.
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, fused=True)

    def print_epoch(epoch: int, result: object) -> None:
        world.print(f"Epoch {epoch} | Batchsize: {local_batch_size} | {result}")

    fit(
        model,
        train_stream,
        optimizer,
        epochs=args.total_epochs,
        global_batch_size=global_batch_size,
        seed=args.seed,
        precision=args.precision,
        out=args.out,
        save_every=args.save_every,
        save_every_steps=args.save_every_steps,
        on_epoch=print_epoch,
    )

    test_result = evaluate_model(model, test_set)
    if world.rank == 0:
        world.print(f"Saved {args.out / 'snapshot.pt'}")
        print(f"Test accuracy: {test_result}")


def main(argv: list[str] | None = None) -> None:
    parser = resumable_options("07_webdataset")
    add = parser.add_flag
    add("--shards", help="a folder, a brace pattern or a URL; by default, --data is packed")
    add("--test_shards", help="shards to test on; by default, the test split of --data")
    add("--index", help="the index of --shards, if it is not stored next to them")
    add("--classes", type=at_least_one, help="by default as in --data, or 10 with --test_shards")
    add("--resample_steps", type=at_least_one, help="resample shards, for so many steps per epoch")
    args = parser.parse_args(argv)
    with process_group(device=args.device) as world, tempfile.TemporaryDirectory() as temp_dir:
        run_training(args, world, temp_dir)


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(2)
