"""Run again after a save, some rank lacks part of the saved state, or an old order comes back."""

import itertools
import json
import os
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ddp_tutorial.checking import failures
from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import (
    CheckpointLoaded,
    CheckpointSaved,
    FileLookup,
    ScriptEnded,
    StateSaved,
    Step,
    TrainingState,
)
from ddp_tutorial.checking.experiments import record_run
from ddp_tutorial.checking.job import StopReason
from ddp_tutorial.checking.resumed_data import (
    BATCHES_TO_COMPARE,
    Position,
    ResumedData,
    epoch_of,
    locate_in_data,
)
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import FAULT, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import display_path, format_ranks, pluralize

LESSON = "06"
ADVICE = 'Pass the arguments that make it resume, as in --resume-args "--resume {}"'
EXACT, ROUNDED = 1e-6, 2e-2  # Relative errors. A checkpoint may be stored in 16 bits.
MAX_SIDECAR_BYTES = 100_000
# load_state_dict's error, if its first missing and unexpected keys differ only by `module.`.
WRAPPER_MISMATCH = re.compile(
    r'Missing key\(s\) in state_dict: "(?:module\.([^"]+)".*Unexpected key\(s\) in state_dict: "\1"'
    r'|([^"]+)".*Unexpected key\(s\) in state_dict: "module\.\2")',
    re.DOTALL,
)
# torch.load's error, unless the class that it refuses is the checker's own.
REFUSED_CLASS = re.compile(r"Unsupported global: GLOBAL (?!ddp_tutorial\.checking)(\S+)")
NUMBER_AS_TENSOR = re.compile(
    r"AttributeError: '(?:float|int)' object has no attribute '(?:to|cuda|cpu|item)'"
)
WHOLE_NUMBER = re.compile(r"(?<!\d)(?<!\d\.)\d{1,18}(?!\.?\d)")


def check(run: Run) -> Verdict:
    saves = [save for rank in run.ranks for save in rank.events_of(CheckpointSaved)]
    paths = [save.path for save in saves if save.after_training_began]
    if not paths:
        return NotChecked("no checkpoint was saved")
    if run.noted("sharded"):
        return NotChecked("the weights are sharded")
    if not all(rank.events_of(TrainingState) for rank in run.ranks):
        return NotChecked("no optimizer took a step")
    kept = run.scratch.interrupted
    if not kept.summary.exists():
        return NotChecked(
            "no step followed a save. Make the script save earlier, and pass --resume-args unless "
            "it resumes by itself"
        )
    written = files_written_in_training(run)
    example = next((path for path in reversed(paths) if Path(path) in written), paths[-1])
    folder = Path(example).parent
    if re.search(r"[-_]\d+$", folder.name) and sum(path.parent == folder for path in written) > 1:
        example = str(folder)  # The checkpoint is a numbered folder, such as checkpoint-500.
    advice = ADVICE.format(display_path(example))
    if run.plan.resume_args is None and not looked_for(run, written):
        return NotChecked(f"the script does not look for its checkpoint. {advice}")

    optimizers = [step.optimizer for step in run.ranks[0].events_of(Step)]
    steps = max(map(optimizers.index, optimizers)) + BATCHES_TO_COMPARE
    args = run.plan.args + (run.plan.resume_args or ())
    plan = replace(
        run.plan,
        args=args,
        files_from=kept.root,
        stop_after_steps=steps,
        purpose="to test resuming",
    )
    with record_run(plan) as resumed:
        if resumed.world_size != run.world_size or not all(
            rank.events_of(TrainingState) and rank.events_of(Step) for rank in resumed.ranks
        ):
            unchecked = NotChecked(f"run again after a save, {why_no_step(resumed)}")
            return find_failed_load(run, resumed, written) or unchecked
        return Comparison(run, resumed, written).verdict(advice)


def files_written_in_training(run: Run) -> set[Path]:
    overlay = run.scratch.interrupted.overlay
    began = run.scratch.training_began.stat().st_mtime_ns
    return {
        "/" / path.relative_to(overlay)
        for path in overlay.rglob("*")
        if (path.is_symlink() or not path.is_dir()) and path.lstat().st_mtime_ns >= began
    }


def looked_for(run: Run, written: set[Path]) -> bool:
    """Whether some process looked, before training, for a file that the script went on to write."""
    folders = {folder for path in written for folder in path.parents}
    for log in run.logs.by_pid.values():
        for lookup in log.events_of(FileLookup):
            path = Path(lookup.path)
            if path in written or not written.isdisjoint(path.parents):
                return True
            if path in folders and (lookup.is_listing or not os.path.exists(path)):
                return True
    return False


def find_failed_load(first: Run, resumed: Run, written: set[Path]) -> Finding | None:
    """Any other crash may come from the checker, or from the wrong --resume-args."""
    for log in resumed.logs.by_pid.values():
        load, end = log.last_event(CheckpointLoaded), log.last_event(ScriptEnded)
        if not (load and end and Path(load.path) in written):
            continue
        if WRAPPER_MISMATCH.search(end.error):
            problem = (
                "only one of the saved state dict and the model has keys that start with `module.`"
            )
            fix = "Save and load the unwrapped model, ddp_model.module."
        elif refused := REFUSED_CLASS.search(end.error):
            problem = f"it holds an object of {refused[1]}, which torch.load refuses"
            fix = (
                "Save only tensors and plain Python values, such as vars(args) in place of args. "
                "From torch 2.6 on, torch.load defaults to weights_only=True."
            )
        elif NUMBER_AS_TENSOR.match(end.error) and load.has_optimizer and is_real_save(first):
            problem = f"it stopped with {end.error.rstrip('.')}"
            fix = "A saved Python number is loaded as a number. Do not treat it as a tensor."
        else:
            continue
        evidence = (
            "The script was run again after a save, and could not resume from its own "
            f"{display_path(load.path)}: {problem}."
        )
        return Finding(FAULT, load.location, evidence, fix)
    return None


def step_of_kept_files(run: Run) -> int:
    return int(json.loads(run.scratch.interrupted.summary.read_text())["steps"])


def is_real_save(run: Run) -> bool:
    """An early save may hold a placeholder, such as `best = 0`, that a real run would replace."""
    changes = [rank.note(name) for rank in run.ranks for name in ("truncated", "forced a branch")]
    return all(change.steps > step_of_kept_files(run) for change in changes if change)


def why_no_step(resumed: Run) -> str:
    if resumed.stop_reason is StopReason.TIMEOUT:
        return "it took no step before --timeout"
    if resumed.stop_reason is StopReason.HUNG:
        return "it hung before its first step"
    if errors := failures.script_errors(resumed):
        end, who = errors[0]
        output = resumed.output_tail[-1:] if end.error.startswith("SystemExit") else []
        message = " ".join([end.error, *output]).rstrip(".")
        return f"{who} stopped with {textwrap.shorten(message, 300)}"
    return "it took no step"


def rows_match(one: np.ndarray, other: np.ndarray, tolerance: float = EXACT) -> np.ndarray:
    """Compare projections, and return a bool for each parameter."""
    distance = np.linalg.norm(one - other, axis=-1)
    return np.asarray(distance <= tolerance * np.linalg.norm(other, axis=-1))


def learning_rates(rank: EventLog, names: list[str], start: int = 0) -> list[list[float]]:
    return [step.learning_rates for step in rank.events_of(Step)[start:] if step.names == names]


def same_rates(one: list[float], other: list[float]) -> bool:
    return len(one) == len(other) and np.allclose(one, other, rtol=EXACT, atol=0)


def format_rates(rates: list[float], other: list[float]) -> str:
    """Show the first parameter group in which the two differ."""
    return f"{next((rate for rate, each in zip(rates, other) if rate != each), rates[0]):.6g}"


@dataclass
class Trained:
    """One optimizer's parameters on one rank, at three moments."""

    rank: int
    initial: TrainingState
    saved: TrainingState
    resumed: TrainingState
    # With local SGD or a sharded optimizer, a rank may rightly get what another rank saved.
    saved_by_all: list[TrainingState]

    def has_saved(self, field: str, tolerance: float = EXACT) -> np.ndarray:
        resumed = getattr(self.resumed, field)
        matches = [
            rows_match(resumed, getattr(each, field), tolerance) for each in self.saved_by_all
        ]
        return np.asarray(np.any(matches, axis=0))

    def is_initial(self, field: str) -> np.ndarray:
        """The parameters for which training changed this field, and resuming changed it back."""
        initial = getattr(self.initial, field)
        has_changed = ~rows_match(getattr(self.saved, field), initial)
        return np.asarray(has_changed & rows_match(getattr(self.resumed, field), initial))


class Comparison:
    """The start of the resumed run, against the step that followed the save in the first run."""

    def __init__(self, first: Run, resumed: Run, written: set[Path]) -> None:
        self.first, self.resumed, self.written = first, resumed, written
        self.saves = [
            save for log in first.logs.by_pid.values() for save in log.events_of(StateSaved)
        ]
        self.steps = self.step_of_checkpoint()
        self.save = [save for save in self.saves if save.steps == self.steps][-1]
        self.loads = [
            load
            for log in resumed.logs.by_pid.values()
            for load in log.events_of(CheckpointLoaded)
            if Path(load.path) in written
        ]
        self.location = self.loads[0].location if self.loads else self.save.location
        self.introduction = f"The script was run again from its save after step {self.steps:,}."

    def step_of_checkpoint(self) -> int:
        """The script may have chosen an earlier checkpoint than the last, such as the best one."""
        latest = step_of_kept_files(self.first)
        resumed = self.resumed.ranks[0].events_of(TrainingState)[0]
        matching = [
            state.saved_at
            for state in self.first.ranks[0].events_of(TrainingState)
            if 0 < state.saved_at <= latest
            and state.names == resumed.names
            and rows_match(resumed.weights, state.weights).all()
        ]
        return max(matching, default=latest)

    @cached_property
    def trained(self) -> list[Trained]:
        """Pair the optimizers of the two runs. The list is empty if that is not possible."""
        saved = [
            [state for state in rank.events_of(TrainingState) if state.saved_at == self.steps]
            for rank in self.first.ranks
        ]
        paired = []
        for rank, (before, after) in enumerate(zip(self.first.ranks, self.resumed.ranks)):
            states = after.events_of(TrainingState)
            for names in dict.fromkeys(tuple(state.names) for state in states):
                initial, own, resumed, by_all = (
                    [state for state in group if tuple(state.names) == names]
                    for group in (
                        before.events_of(TrainingState),
                        saved[rank],
                        states,
                        sum(saved, []),
                    )
                )
                if not own:
                    return []
                paired += [Trained(rank, *each, by_all) for each in zip(initial, own, resumed)]
        return paired

    @cached_property
    def data(self) -> ResumedData:
        return locate_in_data(self.first, self.resumed, self.save)

    def verdict(self, advice: str) -> Verdict:
        if not self.trained or len(self.first.ranks[0].events_of(Step)) <= self.steps:
            return NotChecked("run again after a save, it trained other parameters")
        if not all(np.isfinite(each.saved.weights).all() for each in self.trained):
            return NotChecked("the saved weights are not finite")
        if all(rows_match(each.saved.weights, each.initial.weights).all() for each in self.trained):
            return self.check_order_alone()
        has_weights = any(self.restored(each, "weights").any() for each in self.trained)
        if not self.means_to_resume(has_weights):
            how = "loaded only weights, as for fine-tuning" if has_weights else "did not resume"
            if self.first.plan.resume_args is None:
                return NotChecked(f"run again after a save, the script {how}. {advice}")
            return NotChecked(f"run again with --resume-args, the script {how}")
        weights = self.check_weights()
        if isinstance(weights, NotChecked):  # It is unclear which save the run has resumed from.
            return weights
        verdicts = [weights, self.check_optimizer(), self.check_learning_rate(), self.check_order()]
        if findings := [verdict for verdict in verdicts if isinstance(verdict, Finding)]:
            evidence = " ".join(finding.evidence for finding in findings)
            return replace(
                findings[0],
                evidence=f"{self.introduction} {evidence}",
                fix=" ".join(finding.fix for finding in findings),
            )
        return next((each for each in verdicts if isinstance(each, NotChecked)), Passed())

    def restored(self, trained: Trained, field: str) -> np.ndarray:
        """The parameters for which this field has its saved value, and could not have by chance."""
        is_initial = rows_match(getattr(trained.resumed, field), getattr(trained.initial, field))
        return np.asarray(trained.has_saved(field) & ~is_initial)

    def means_to_resume(self, has_weights: bool) -> bool:
        """Loading weights to fine-tune or to evaluate them is not an attempt to resume."""
        if any(self.restored(each, "optimizer_state").any() for each in self.trained):
            return True
        if self.data.position is Position.NEXT_BATCH:
            return True
        if self.first.plan.resume_args is not None:
            return has_weights or bool(self.loads)
        if self.loads and self.resumed.noted("loaded no key"):
            return not self.first.noted("loaded no key")
        if not has_weights:
            return False
        if len({self.restored(each, "weights").any() for each in self.of_first_optimizer}) > 1:
            return True  # Whatever the purpose, every rank needs the weights.
        return any(
            load.has_optimizer or (load.has_counter and not self.data.starts_over)
            for load in self.loads
        )

    @property
    def of_first_optimizer(self) -> list[Trained]:
        return list({each.rank: each for each in reversed(self.trained)}.values())

    def finding(self, ranks: set[int], problem: str, fix: str) -> Finding:
        who = "every rank" if len(ranks) == self.first.world_size else format_ranks(ranks)
        return Finding(FAULT, self.location, f"On {who}, {problem}.", fix)

    def lost_weights(self, trained: Trained) -> np.ndarray:
        """Weights that merely differ from the saved ones may be an average, or may be rounded."""
        resumed, saved = trained.resumed.weights, trained.saved.weights
        drift = np.linalg.norm(saved - trained.initial.weights, axis=1)
        distance = np.linalg.norm(saved - resumed, axis=1)
        is_unrelated = (distance > 5 * drift) & ~rows_match(resumed, saved, 0.5) & (drift > 0)
        is_lost = trained.is_initial("weights") | is_unrelated
        for other in self.trained:
            if other.rank != trained.rank and other.saved.names == trained.saved.names:
                is_lost |= self.restored(other, "weights") & rows_match(saved, other.saved.weights)
        if self.resumed.noted("loaded no key") and not self.first.noted("loaded no key"):
            is_lost |= not self.restored(trained, "weights").any()
        is_lost &= ~trained.has_saved("weights")
        in_files = np.concatenate([save.tensors for save in self.saves])
        for row in np.flatnonzero(is_lost):
            is_lost[row] = not rows_match(in_files, resumed[row]).any() or not resumed[row].any()
        return np.asarray(is_lost)

    def check_weights(self) -> Verdict:
        lost = [(each, self.lost_weights(each)) for each in self.trained]
        lost = [(each, rows) for each, rows in lost if rows.any()]
        if not lost:
            if all(each.has_saved("weights").all() for each in self.trained):
                return Passed()
            return NotChecked(
                "the resumed weights are not exactly those that were being trained. They may be an "
                "average, or rounded"
            )
        ranks, (trained, rows) = {each.rank for each, _ in lost}, lost[0]
        problem = (
            f"the saved weights were missing in {rows.sum()} of {pluralize(len(rows), 'parameter')}"
            f", such as {trained.saved.names[rows.argmax()]}"
        )
        notes = [rank.note("loaded no key") for rank in self.resumed.ranks]
        if note := next(filter(None, notes), None):
            fix = (
                "No key of the state dict matched, and strict=False hides that. Save and load the "
                "unwrapped model, whose keys do not start with `module.`, with strict=True."
            )
            return replace(self.finding(ranks, problem, fix), location=note.location)
        fix = "Save every parameter, and load it into the model that is trained."
        if len(ranks) < self.first.world_size:
            fix = (
                "Load the weights on every rank. DDP copies rank 0's weights to the others only "
                "when it wraps the model."
            )
        return self.finding(ranks, problem, fix)

    def check_optimizer(self) -> Verdict:
        ranks = {each.rank for each in self.trained if each.is_initial("optimizer_state").any()}
        if not ranks:
            if all(each.has_saved("optimizer_state", ROUNDED).all() for each in self.trained):
                return Passed()
            return NotChecked("the resumed optimizer state is neither the saved one nor a new one")
        fix = (
            "Save optimizer.state_dict(), and load it into the optimizer that takes the steps, "
            "after that has been built."
        )
        if len(ranks) < self.first.world_size:
            fix = "Load the optimizer's state on every rank, because DDP never copies it."
        return self.finding(ranks, "the optimizer's state, such as its momentum, was reset", fix)

    def check_learning_rate(self) -> Verdict:
        problems = [(each, self.schedule_problem(each)) for each in self.trained]
        found = [(each, problem) for each, problem in problems if isinstance(problem, str)]
        if not found:
            return next(
                (problem for _, problem in problems if isinstance(problem, NotChecked)), Passed()
            )
        ranks = {each.rank for each, _ in found}
        if len(ranks) == self.first.world_size and self.may_rightly_rewind(found[0][0]):
            return NotChecked(
                "the learning rate went back, but the script may be repeating an unfinished epoch"
            )
        fix = (
            "Save the scheduler's state_dict(), or the counter that sets the learning rate, after "
            "advancing it. Load it on every rank, with the optimizer's."
        )
        return self.finding(ranks, found[0][1], fix)

    def schedule_problem(self, trained: Trained) -> str | NotChecked | None:
        rank, names = trained.rank, trained.saved.names
        rates = learning_rates(self.first.ranks[rank], names)
        due = learning_rates(self.first.ranks[rank], names, self.steps)
        before = rates[: len(rates) - len(due)]
        resumed = learning_rates(self.resumed.ranks[rank], names)[:BATCHES_TO_COMPARE]
        if not (before and due and resumed):
            return NotChecked("an optimizer took too few steps to compare its learning rate")

        def describe(number: int) -> str:
            actual, expected = resumed[number], due[number]
            return (
                f"the learning rate in step {self.steps + number + 1:,} was "
                f"{format_rates(actual, expected)} instead of {format_rates(expected, actual)}"
            )

        for number, (rate, initial, expected) in enumerate(zip(resumed, rates, due)):
            is_recent = any(same_rates(rate, each) for each in (before[-1], due[0], expected))
            if same_rates(rate, initial) and not is_recent:
                return f"{describe(number)}, as at the start of training"
        schedules = trained.resumed.schedules
        is_saved = schedules == trained.saved.schedules or set(schedules) <= set(
            self.save.schedules
        )
        has_own_counter = not self.first.noted("gave a scheduler the epoch")
        if schedules == trained.initial.schedules and not is_saved and has_own_counter:
            return "the learning-rate scheduler started again from its first step"
        if same_rates(resumed[0], due[0]):
            return None
        is_behind = same_rates(resumed[0], before[-1])
        changes_by_epoch = len(before) > 1 and same_rates(before[-1], before[-2])
        if is_behind and changes_by_epoch and self.data.position is Position.NEXT_BATCH:
            return f"{describe(0)}, as in the epoch before"
        if self.data.position is Position.NEXT_BATCH and self.is_epoch_ahead(trained, resumed[0]):
            return f"{describe(0)}, as in the epoch after"
        # One step's lag is harmless, but after one step it looks the same as a new start.
        if is_behind and not same_rates(resumed[0], rates[0]):
            return None
        return NotChecked(f"after resuming, {describe(0)}, which may be intended")

    def is_epoch_ahead(self, trained: Trained, resumed: list[float]) -> bool:
        """Whether each epoch has a rate of its own, and the resumed run has skipped one of them."""
        steps = self.first.ranks[trained.rank].events_of(Step)
        later = [step for step in steps[self.steps :] if step.names == trained.saved.names]
        epochs = [
            [step.learning_rates for step in epoch]
            for _, epoch in itertools.groupby(later, epoch_of)
        ]
        if len(epochs) < 2 or len(epochs[0]) < 2:
            return False
        due, following = epochs[:2]
        earlier = learning_rates(self.first.ranks[trained.rank], trained.saved.names)[: -len(later)]
        return (
            not same_rates(earlier[-1], due[0])
            and all(same_rates(rate, due[0]) for rate in due)
            and same_rates(resumed, following[0])
        )

    def may_rightly_rewind(self, trained: Trained) -> bool:
        """A script that repeats the first epoch may repeat its learning rates too."""
        if self.may_derive_epoch:
            first, second, *_ = learning_rates(self.first.ranks[0], trained.saved.names)
            if self.data.starts_over or same_rates(first, second):
                return True
        # A save that the checker forced may be meant for an epoch's end, and hold only the epoch.
        forced = self.first.ranks[0].note("forced a branch")
        if forced and forced.steps == self.steps and not self.saves_step_count:
            return True
        step = self.first.ranks[0].events_of(Step)[0]
        has_epochs = len(self.save.loop_runs) > 1 or any(
            forward.loader_pass is not None for forward in step.forwards
        )
        is_interrupted = self.data.position is Position.INTERRUPTED_EPOCH
        return has_epochs and is_interrupted and self.data.starts_over

    @cached_property
    def may_derive_epoch(self) -> bool:
        """After shortened epochs, `step // len(loader)` is an earlier epoch through no bug."""
        truncated = self.first.ranks[0].note("truncated")
        return bool(truncated and truncated.steps <= self.steps and self.saves_step_count)

    @cached_property
    def saves_step_count(self) -> bool:
        counts = (self.steps, self.save.backwards)
        saved = {each for save in self.saves if save.steps == self.steps for each in save.integers}
        # The script may count samples or tokens, which are a multiple of the steps.
        if any(number > 0 and number % count == 0 for number in saved for count in counts):
            return True
        numbers = saved | self.numbers_beside_checkpoint()
        return any(abs(number - count) <= 1 for number in numbers for count in counts)

    def numbers_beside_checkpoint(self) -> set[int]:
        """A step count may also be kept in a small text file, or in a name such as step-500."""
        logs = self.resumed.logs.by_pid.values()
        looked_up = {Path(lookup.path) for log in logs for lookup in log.events_of(FileLookup)}
        texts = []
        for path in self.written & looked_up:
            texts += [part.name for part in (path, path.parent) if not os.path.exists(part)]
            file = self.first.scratch.interrupted.overlay / path.relative_to("/")
            if file.is_file() and file.stat().st_size < MAX_SIDECAR_BYTES:
                with suppress(UnicodeError):
                    texts.append(file.read_text())
        return set(map(int, WHOLE_NUMBER.findall(" ".join(texts))))

    def check_order_alone(self) -> Verdict:
        """Weights that never change show neither that a run resumed, nor from which save."""
        saves = [save for rank in self.first.ranks for save in rank.events_of(CheckpointSaved)]
        is_last_save = {save.path for save in saves} == {load.path for load in self.loads}
        order = self.check_order()
        if isinstance(order, Finding) and is_last_save and not self.data.starts_over:
            return replace(order, evidence=f"{self.introduction} {order.evidence}")
        return NotChecked("the weights had not changed when they were saved")

    def check_order(self) -> Verdict:
        if self.data.position is Position.UNKNOWN:
            return NotChecked(
                "the state was restored, but random sampling or augmentation hides the data's order"
            )
        if self.data.position is not Position.FINISHED_EPOCH:
            return Passed()
        if self.may_derive_epoch and self.data.skips_batches:
            return Passed()  # It goes on with an epoch that only the checker had ended.
        if self.may_derive_epoch:
            return NotChecked(
                "an earlier epoch's order came back, but the script may compute its epoch from the "
                "step count, and the epochs were shortened. Check it on a smaller dataset"
            )
        evidence = (
            f"Rank 0 got the batches of epoch {self.data.epoch} again, counting from 0, although "
            "that epoch was finished."
        )
        fix = (
            "Save the number of the next epoch, start the loop there, and shuffle with it, as in "
            "sampler.set_epoch(epoch)."
        )
        return Finding(FAULT, self.location, evidence, fix)
