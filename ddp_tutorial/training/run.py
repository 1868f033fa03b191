"""What happens between the steps of a run: logging, evaluating, saving and stopping."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.argument_checks import require_same_on_all_ranks
from ddp_tutorial.training.divergence import (
    FiniteCheck,
    divergence_error,
    require_usable_loss_scale,
)
from ddp_tutorial.training.folder import print_on_rank_0, save_snapshot
from ddp_tutorial.training.hyperparameters import optimizer_hyperparameters
from ddp_tutorial.training.loop import Epoch
from ddp_tutorial.training.losses import LossSum
from ddp_tutorial.training.metrics import LossBuffer, ReducedLosses, ThroughputTimer
from ddp_tutorial.training.signals import STOPPED_EXIT_CODE
from ddp_tutorial.training.state import RunState
from ddp_tutorial.world import from_every_rank, on_rank_0, raise_on_all_ranks


@dataclass
class Run:
    """All ranks call every method, and all of them reach the same decisions."""

    state: RunState
    received_signals: list[int]
    epochs: int
    save_every: int
    save_every_steps: int | None
    evaluator: Callable[[], dict[str, float]] | None
    on_epoch: Callable[[int, Epoch], None] | None

    def __post_init__(self) -> None:
        self.train_step = self.state.train_step
        self.log = self.state.log
        self.steps_per_epoch = len(self.state.batches)
        self.loss_buffer = LossBuffer(self.train_step.device)
        self.timer = ThroughputTimer()
        self.require_finite = FiniteCheck(self.train_step.replica)
        self.pending_records: list[dict[str, Any]] = []
        # Often only rank 0 has a callback, but every rank must join the collectives after it.
        if any(from_every_rank(lambda: self.on_epoch is not None)):
            self.on_epoch = self.on_epoch or (lambda *_: None)

    def save_is_due(self) -> bool:
        step = self.train_step.global_step
        epochs_done, batch = divmod(step, self.steps_per_epoch)
        if batch == 0 and (epochs_done % self.save_every == 0 or epochs_done == self.epochs):
            return True
        return self.save_every_steps is not None and step % self.save_every_steps == 0

    def after_step(self, loss: LossSum, epoch: int, lr: float, samples: int) -> bool:
        """Return True if the ranks have agreed to stop, and have saved a snapshot."""
        step = self.train_step.global_step
        self.loss_buffer.losses.append(loss)
        self.pending_records.append({"step": step, "epoch": epoch, "lr": lr, "samples": samples})
        epoch_ends = step % self.steps_per_epoch == 0
        if not (self.loss_buffer.is_full or epoch_ends or self.save_is_due()):
            return False

        reduced = self.sync()
        should_stop = reduced.should_stop
        records = self.complete_records(reduced)
        if epoch_ends and self.evaluator:
            records[-1] |= self.evaluator()
            should_stop = self.sync().should_stop  # A signal may have arrived during evaluation.
        self.log.append(records)

        is_last_step = step == self.epochs * self.steps_per_epoch
        require_usable_loss_scale(self.train_step.scaler, step, is_last_step)
        if epoch_ends:
            self.require_some_label_counted()
            self.train_step.replica.broadcast_buffers()
            self.state.on_epoch_is_pending = self.on_epoch is not None
        if should_stop or self.save_is_due():
            self.save()
        return should_stop

    def after_epoch(self) -> None:
        if self.on_epoch:
            epoch = self.train_step.global_step // self.steps_per_epoch - 1
            with self.state.model_changes.track():
                self.on_epoch(epoch, self.log.last_epoch(self.steps_per_epoch))
            hyperparameters = optimizer_hyperparameters(self.train_step.optimizer.param_groups)
            require_same_on_all_ranks(
                hyperparameters | self.state.model_changes.requires_grad_flags(),
                advice="Have on_epoch make the same changes on all ranks.",
            )
            self.train_step.replica.broadcast_params_and_buffers()
            self.state.update_data_fingerprint()  # on_epoch may change the dataset.
        self.state.on_epoch_is_pending = False

        should_stop = self.sync().should_stop
        # The save before on_epoch was for it to read. This one includes its changes.
        if should_stop or (self.on_epoch and self.save_is_due()):
            self.save()
        if should_stop:
            self.stop()

    def sync(self) -> ReducedLosses:
        # A rank that acted on a signal alone would leave the others waiting in an all-reduce.
        return self.loss_buffer.sync(wants_to_stop=bool(self.received_signals))

    def complete_records(self, reduced: ReducedLosses) -> list[dict[str, Any]]:
        """Add the global losses and the timings to the records of the steps since the last sync."""
        records = self.pending_records
        self.pending_records = []
        for record, total, count in zip(records, reduced.totals, reduced.counts):
            if not math.isfinite(total + count):
                raise divergence_error(f"The loss is {total + count} at step {record['step']}")
            record["ranks"] = self.train_step.world_size
            record["loss"] = total / count if count else None
            if count != record["samples"]:
                record["count"] = int(count) if count.is_integer() else count
        records[-1] |= self.timer.lap(sum(record["samples"] for record in records))
        return records

    def require_some_label_counted(self) -> None:
        (last_record,) = self.log.records(last=1)
        if last_record.get("count") != 0:
            return
        if math.isnan(self.log.last_epoch(self.steps_per_epoch).loss):
            raise UsageError(
                "Every label in this epoch was ignored, so nothing can be learnt. "
                "Check that the labels are not all -100, and the count that batch_loss returns."
            )

    def save(self) -> None:
        on_rank_0(lambda: self.require_finite(self.train_step.global_step))
        if self.state.path:
            save_snapshot(self.state.path, self.state)

    def stop(self) -> None:
        outcome = f"and saved {self.state.path}" if self.state.path else "with nowhere to save"
        print_on_rank_0(f"Stopped by a signal after step {self.train_step.global_step}, {outcome}")
        raise_on_all_ranks(SystemExit(STOPPED_EXIT_CODE))
