"""A training loop that can be stopped at any moment and resumed exactly."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ddp_tutorial.data.batches import BatchSource, CollateFunction, Collator, require_at_least
from ddp_tutorial.data.map_style import MapStyleBatches
from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.argument_checks import (
    require_batches_for_batch_norm,
    require_long_enough_schedule,
    require_same_on_all_ranks,
)
from ddp_tutorial.training.evaluation import make_evaluator
from ddp_tutorial.training.folder import open_run_folder
from ddp_tutorial.training.layers import set_training_mode
from ddp_tutorial.training.loop import Epoch
from ddp_tutorial.training.losses import (
    BatchLoss,
    LossFunction,
    cross_entropy_per_sample,
    make_batch_loss,
)
from ddp_tutorial.training.progress import epoch_bar
from ddp_tutorial.training.run import Run
from ddp_tutorial.training.signals import catch_stop_signals
from ddp_tutorial.training.state import RunState
from ddp_tutorial.training.train_step import TrainStep


def fit(
    model: nn.Module,
    dataset: Any,
    optimizer: torch.optim.Optimizer,
    *,
    epochs: int,
    global_batch_size: int,
    out: str | Path | None = None,
    seed: int = 0,
    loss_fn: LossFunction = cross_entropy_per_sample,
    batch_loss: BatchLoss | None = None,
    collate_fn: CollateFunction | None = None,
    scheduler: Any = None,
    extra_state: dict[str, Any] | None = None,
    accumulation_steps: int = 1,
    clip_norm: float | None = None,
    precision: str = "fp32",
    num_workers: int = 0,
    drop_last: bool = False,
    find_unused_parameters: bool = False,
    test_set: Any = None,
    save_every: int = 1,
    save_every_steps: int | None = None,
    on_epoch: Callable[[int, Epoch], None] | None = None,
) -> list[dict[str, Any]]:
    """Train an unwrapped model in place, on all ranks or alone. Return the log, a dict per step.

    With `out`, resume from the snapshot in that folder, and save one every `save_every` epochs,
    every `save_every_steps` steps and at the end. On SIGTERM or SIGUSR1, save and exit with 143.
    docs/reference.md describes each argument. The rarer cases follow.

    What is trained
        Every parameter in the optimizer is averaged, zeroed and saved, even if it is outside the
        model (at the cost of an all-reduce of its own), or is unfrozen or added during the run. A
        layer in eval() whose parameters are all frozen stays in eval(). If all of a step's labels
        are ignored, its gradient is zero, but momentum and weight decay still apply.

    Randomness
        fit reseeds the global RNGs of torch, NumPy and Python. Each loader worker has its own seed
        on each rank and in each epoch. An RNG that the dataset keeps for itself is not saved.
        Change a dataset only in `on_epoch`, and never its length.

    Loader workers
        They are forked on Linux, even on Python 3.14. They are spawned on macOS outside `launch`,
        after multiprocessing.set_start_method("spawn"), and before Python 3.14 also after
        "forkserver". Spawned workers import torch again in every epoch, and need a dataset and a
        `collate_fn` that can be pickled.

    on_epoch
        When it is called, all ranks have the same buffers and, if a save is due, snapshot.pt holds
        this epoch's weights. Afterwards all ranks take rank 0's weights and buffers, and the
        snapshot is written again. A call that is interrupted is repeated on resuming.

        Resuming restores its changes to weights, buffers, requires_grad, a frozen layer's mode, a
        layer's plain attributes (such as a Dropout's p), the RNG states, and the optimizer's
        hyperparameters, state and parameter groups. Ranks that end up with different
        hyperparameters or frozen parameters are stopped. If it adds, removes, prunes or replaces a
        layer, the run resumes only once the script builds the model that way. A hook or another
        object that it sets on a layer is not restored, and fit prints its name. Put anything else,
        such as the dataset's state or a best metric, in `extra_state`.

    Resuming
        Rank 0 writes the snapshot. Each node looks in `out`, and the newest one is sent to all
        ranks. Rank 0's `extra_state` is saved, and every rank gets it back with CPU tensors.
        Compiled and plain models share snapshots. A TorchScript model may differ by rounding. A
        LambdaLR's new function takes effect after the first step. On three or more ranks the first
        batch goes through the model twice, and the RNG states, buffers and `extra_state` are
        restored in between. To recognise the data, rank 0 loads 16 samples twice, at the start and
        after each `on_epoch`. The data counts as different if a field of more than 4 of them has
        changed. Fields that differ between the two loads, file paths and URLs are not compared.

    Rejected before the first step
        A model that is wrapped in DDP, sharded, or has uninitialized parameters; an unused
        parameter on several ranks, without `find_unused_parameters`; several optimizers, one that
        needs a closure, or a sharded one with `out`; ReduceLROnPlateau as the `scheduler`, or a
        OneCycleLR that is too short; fp16 with 16-bit parameters, or with fused SGD and dampening;
        BatchNorm that would train on a single sample; an IterableDataset or a DataLoader; a
        `test_set` whose first batch fails; and state that would not load with weights_only=True.
    """
    require_at_least(1, epochs=epochs, accumulation_steps=accumulation_steps, save_every=save_every)
    if save_every_steps is not None:
        require_at_least(1, save_every_steps=save_every_steps)
    batches = as_batch_source(dataset, global_batch_size, num_workers, seed, drop_last)
    train_step = TrainStep(
        model=model,
        optimizer=optimizer,
        batch_loss=make_batch_loss(loss_fn, batch_loss),
        scheduler=scheduler,
        extra_state=extra_state or {},
        accumulation_steps=accumulation_steps,
        clip_norm=clip_norm,
        precision=precision,
        find_unused_parameters=find_unused_parameters,
    )
    require_batches_for_batch_norm(model, batches.smallest_local_batch() // accumulation_steps)
    collator = Collator(collate_fn, accumulation_steps, pin_memory=train_step.device.type == "cuda")
    snapshot_path = None if out is None else Path(out).expanduser() / "snapshot.pt"
    state = RunState(train_step, batches, seed, snapshot_path)

    # Ranks that differed in any of these would call different collectives, and hang.
    control_flow = {
        "epochs": epochs,
        "save_every": (save_every, save_every_steps),
        "whether out is given": out is not None,
        "whether test_set is given": test_set is not None,
        "extra_state": list(train_step.extra_state),
    }
    require_same_on_all_ranks(
        state.settings | control_flow, advice="Give every node the same arguments and data."
    )

    with catch_stop_signals() as signals, open_run_folder(state, epochs):
        require_long_enough_schedule(scheduler, epochs * len(batches) - train_step.global_step)
        evaluator = None
        if test_set is not None:
            evaluator = make_evaluator(model, test_set, loss_fn, batch_loss, collate_fn)
        run = Run(state, signals, epochs, save_every, save_every_steps, evaluator, on_epoch)
        if state.on_epoch_is_pending:  # The last attempt ended before on_epoch had returned.
            run.after_epoch()
        for epoch in range(train_step.global_step // len(batches), epochs):
            train_rest_of_epoch(epoch, run, batches, collator)
            run.after_epoch()
    return state.log.records()


def train_rest_of_epoch(epoch: int, run: Run, batches: BatchSource, collator: Collator) -> None:
    train_step = run.train_step
    set_training_mode(train_step.model)
    first_step = train_step.global_step % len(batches)
    local_batches = batches.local_batches(epoch, collator, first_step)
    with epoch_bar(epoch, len(batches), first_step, batches.rank) as bar, closing(local_batches):
        for step, local_batch in enumerate(run.timer.timed(local_batches), first_step):
            lr = float(train_step.optimizer.param_groups[0]["lr"])
            samples = batches.samples_in_step(step)
            loss = train_step(local_batch, samples)
            bar.update()
            should_stop = run.after_step(loss, epoch, lr, samples)
            if should_stop:
                bar.close()
                run.stop()


def as_batch_source(
    dataset: Any, global_batch_size: int, num_workers: int, seed: int, drop_last: bool
) -> BatchSource:
    if not isinstance(dataset, BatchSource):
        return MapStyleBatches(dataset, global_batch_size, num_workers, seed, drop_last)
    same_workers = num_workers in (0, dataset.num_workers)
    if dataset.global_batch_size != global_batch_size or not same_workers:
        raise UsageError("Give stream_shards and fit the same global_batch_size and num_workers.")
    return dataset
