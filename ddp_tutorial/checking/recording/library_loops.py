"""Shortens the loops of Lightning and of Hugging Face's Trainer, through their own ways to stop.

They then validate a shortened epoch, save, and return to the script, as in a real run.
"""

import math
from types import ModuleType
from typing import Any

from ddp_tutorial.checking.events import LoopEnded, LoopRun, RunPlanned
from ddp_tutorial.checking.plan import Truncation
from ddp_tutorial.checking.recording.loops import LoopHooks
from ddp_tutorial.checking.recording.periodic import STEPS_BEFORE_FORCING
from ddp_tutorial.checking.recording.truncation import LoopMonitor
from ddp_tutorial.instrumenting.patching import Function, intercept, on_import

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class LibraryLoop:
    """Records a library's loop over batches or epochs as if it were one of the user's."""

    def __init__(self, loops: LoopHooks, is_epoch: bool, length: float | None = None) -> None:
        self.loops, self.recorder, self.is_epoch = loops, loops.recorder, is_epoch
        location = self.recorder.current_location()
        loops.loop_runs[location] += 1
        self.loop_run = LoopRun(location, loops.loop_runs[location])
        self.length = None if length is None or math.isinf(length) else int(length)
        self.monitor = LoopMonitor(loops.truncator, location, is_epoch, self.length)
        self.iterations, self.was_truncated = 0, False
        self.recorder.iterations[self.loop_run] = 1

    def next_iteration(self) -> None:
        self.iterations += 1
        self.recorder.iterations[self.loop_run] = self.iterations + 1

    def should_stop(self) -> bool:
        self.next_iteration()
        self.was_truncated = self.monitor.should_stop(self.iterations)
        return self.was_truncated

    def end(self, may_end_early: bool) -> None:
        self.recorder.iterations.pop(self.loop_run, None)
        self.loops.record(
            self.monitor,
            LoopEnded(
                self.loop_run,
                self.iterations,
                self.length,
                self.was_truncated,
                may_end_early,
                is_innermost=self.is_epoch,
            ),
        )


class LightningHooks:
    """The loader cuts an epoch short, and Lightning is told that the last batch has been run."""

    def __init__(self, loops: LoopHooks) -> None:
        self.loops, self.recorder = loops, loops.recorder
        self.run: LibraryLoop | None = None
        self.epoch: LibraryLoop | None = None

    def patch(self, module: ModuleType) -> None:
        epoch_loop = getattr(module, "_TrainingEpochLoop", None)
        if not hasattr(epoch_loop, "_should_check_val_fx"):  # Before Lightning 2.0.
            return
        intercept(module._FitLoop, "run")(self.fit)
        intercept(module._FitLoop, "on_advance_end")(self.after_epoch)
        intercept(epoch_loop, "run")(self.run_epoch)
        intercept(epoch_loop, "advance")(self.run_batch)
        intercept(epoch_loop, "_should_check_val_fx")(self.should_validate)

    def fit(self, original: Function, fit_loop: Any) -> Any:
        self.run = run = LibraryLoop(self.loops, is_epoch=False)
        try:
            return original(fit_loop)
        finally:
            run.end(may_end_early=True)

    def after_epoch(self, original: Function, fit_loop: Any) -> None:
        original(fit_loop)
        if self.run and not fit_loop.done and self.run.should_stop():
            fit_loop.max_epochs = fit_loop.epoch_progress.current.processed

    def run_epoch(self, original: Function, loop: Any, *args: Any) -> Any:
        trainer = loop.trainer
        if self.run and not self.run.iterations:
            self.recorder.write(lightning_plan(trainer))
        self.epoch = epoch = LibraryLoop(self.loops, True, trainer.num_training_batches)
        try:
            return original(loop, *args)
        finally:
            self.epoch = None
            ends_first = 0 <= trainer.max_steps <= trainer.num_training_batches
            epoch.end(may_end_early=ends_first or trainer.accumulate_grad_batches > 1)

    def run_batch(self, original: Function, loop: Any, *args: Any) -> None:
        epoch, passes = self.epoch, self.recorder.counts.loader_passes
        if epoch is None:
            original(loop, *args)
            return

        def was_cut() -> bool:
            has_ended = self.recorder.counts.loader_passes > passes
            return has_ended and self.loops.last_loader_was_truncated

        try:
            original(loop, *args)
        except StopIteration:
            if not was_cut():
                raise
            loop.batch_progress.is_last_batch = True
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        else:
            epoch.next_iteration()
        epoch.was_truncated |= was_cut()

    def should_validate(self, original: Function, loop: Any, *args: Any) -> Any:
        if self.epoch and self.epoch.was_truncated and loop.batch_progress.is_last_batch:
            return loop._should_check_val_epoch()
        return original(loop, *args)


def lightning_plan(trainer: Any) -> RunPlanned:
    epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
    limits = [trainer.max_steps] if trainer.max_steps > 0 else []
    if epochs and not math.isinf(trainer.num_training_batches):
        limits.append(
            epochs * math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        )
    return RunPlanned(min(limits, default=None), None if trainer.max_steps > 0 else epochs)


class TrainerHooks:
    """Acts like a TrainerCallback. It ends an epoch just before the loader would cut it short."""

    def __init__(self, loops: LoopHooks) -> None:
        self.loops, self.recorder = loops, loops.recorder
        self.run: LibraryLoop | None = None
        self.epoch: LibraryLoop | None = None

    def patch(self, module: ModuleType) -> None:
        intercept(module.CallbackHandler, "call_event")(self.call_event)

    def call_event(
        self,
        original: Function,
        handler: Any,
        event: str,
        args: Any,
        state: Any,
        *more: Any,
        **kwargs: Any,
    ) -> Any:
        control = original(handler, event, args, state, *more, **kwargs)
        if event == "on_train_begin":
            self.run = LibraryLoop(self.loops, is_epoch=False)
            epochs = None if args.max_steps > 0 else state.num_train_epochs
            self.recorder.write(RunPlanned(state.max_steps, epochs))
        elif event == "on_epoch_begin":
            length = length_in_steps(handler.train_dataloader, args.gradient_accumulation_steps)
            self.epoch = LibraryLoop(self.loops, True, length)
        elif event == "on_step_end" and self.run and self.epoch:
            self.after_step(self.run, self.epoch, args, control)
        elif event == "on_epoch_end" and self.run and self.epoch:
            self.epoch.end(may_end_early=args.max_steps > 0 or args.gradient_accumulation_steps > 1)
            if not control.should_training_stop and self.run.should_stop():
                control.should_training_stop = True
        elif event == "on_train_end" and self.run:
            self.run.end(may_end_early=True)
        return control

    def after_step(self, run: LibraryLoop, epoch: LibraryLoop, args: Any, control: Any) -> None:
        is_time_to_save = not run.iterations and epoch.iterations + 1 == STEPS_BEFORE_FORCING
        if is_time_to_save and self.recorder.plan.truncation is Truncation.NORMAL:
            evaluates = getattr(args, "eval_strategy", None) == "steps"
            saves = args.save_strategy == "steps"
            control.should_evaluate |= evaluates
            control.should_save |= saves
            if evaluates or saves:
                self.recorder.note("forced a branch")
        if not control.should_training_stop and epoch.should_stop():
            control.should_epoch_stop = True
            self.loops.cut_training_pass()


def length_in_steps(loader: Any, batches_per_step: int) -> int | None:
    try:
        return math.ceil(len(loader) / batches_per_step)
    except TypeError:
        return None


def shorten_library_loops(loops: LoopHooks) -> None:
    lightning = LightningHooks(loops)
    patches: dict[str, Function] = {
        f"{package}.loops.fit_loop": lightning.patch for package in LIGHTNING_PACKAGES
    }
    on_import(patches | {"transformers.trainer_callback": TrainerHooks(loops).patch})
