"""The events that a process writes to its event log. They are the input of every rule."""

from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddp_tutorial.instrumenting.wording import Location

MANUAL_UPDATE = -1  # `Step.optimizer` when the script updates weights without an optimizer.


class LoopRun(NamedTuple):
    """One execution of a loop. For example, the loop over batches runs once per epoch."""

    location: Location
    number: int


@dataclass
class ProcessGroupInit:
    """The process called init_process_group."""

    location: Location
    rank: int
    world_size: int
    node: int


@dataclass
class ScriptEnded:
    """The script ended in this process. `error` is empty if it succeeded."""

    time: float
    error: str = ""
    traceback: str = ""
    in_checker: bool = False  # True if the checker's own code raised the error.
    steps: int = 0  # If it succeeded: all its steps, including those too late to be recorded.


@dataclass
class Incompatible:
    """The checker needs something that the installed version of a package lacks."""

    package: str  # With its version.
    problem: str


@dataclass
class Stalled:
    """The process has been at the same instruction for a while."""

    stack: tuple[Location, ...]  # The innermost frame comes first.
    waits_for_peers: bool


@dataclass
class Note:
    """A fact that affects how the rules read other events, such as "sharded". Written once."""

    subject: str
    location: Location
    steps: int  # The number of steps taken so far.


@dataclass
class Collective:
    name: str
    contents: str  # The size and dtype, such as "3 float32", if all ranks must agree on them.
    stack: tuple[Location, ...]
    iterations: dict[LoopRun, int]  # The current iteration of each enclosing loop.
    in_forward: bool = False
    may_combine: bool = False  # True if it may bring the other ranks' results to rank 0.


@dataclass
class ReducedValues:
    """The result of a small all-reduce."""

    values: list[float]


class Site(NamedTuple):
    """An expression in the user's code."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int


@dataclass
class UserFiles:
    """The user's files that the process has loaded so far."""

    files: list[str]


@dataclass(eq=False)
class Condition:
    """The script evaluated a comparison, or one part of the test of an `if` or a `while`."""

    site: Site
    stack: tuple[Location, ...]
    steps: int
    outcome: bool | None  # None if the result is not a scalar.
    operands: tuple[float | None, float | None]  # Those of a comparison, if they are scalars.
    loops: tuple[Location, ...]
    follows_forward: bool  # True if the model has run since the last optimizer step.


@dataclass(eq=False)
class PlateauStep:
    """The script called ReduceLROnPlateau.step."""

    stack: tuple[Location, ...]
    steps: int
    value: float


@dataclass
class MetricComputed:
    """The script reduced a tensor to one number. Written at most once per forward pass."""

    loader_pass: int | None
    requires_grad: bool
    has_open_file: bool  # True if a file other than a log is open for writing.


@dataclass
class MetricsCounted:
    """Without gradients, the script computed this many different numbers from one batch."""

    loader_pass: int | None
    count: int


@dataclass(eq=False)
class SliceEvaluated:
    """The model ran without gradients on a slice of a tensor, such as `inputs[rank::size]`."""

    location: Location
    steps: int
    tensor_hash: int  # Identifies the whole tensor.
    rows: range


@dataclass
class DataShared:
    """The process put data where another rank could read it, without a recorded collective."""

    means: str  # Such as "a file" or "a queue".


@dataclass
class GpuSelected:
    location: Location
    index: int
    count: int  # The number of GPUs visible to the process.


@dataclass
class GpuUsed:
    """The rank put its model on a GPU, or put tensors there in step after step."""

    location: Location
    gpu: str  # The physical index on the node, after applying CUDA_VISIBLE_DEVICES.
    holds_model: bool


@dataclass
class ForwardPass:
    """A forward pass whose output was later used in a backward pass."""

    location: Location
    sample_hashes: list[int]  # A hash of each sample in the input.
    loader_pass: int | None  # The number of the LoaderPass that supplied the batch.
    rng_hash: int | None  # A hash of the RNG state, if the forward pass consumed it.
    batchnorm_batch_size: int | None  # The smallest batch that a BatchNorm layer saw.


class RandomDraw(NamedTuple):
    """A random tensor that the training loop created outside the model and the dataset."""

    location: Location
    rows: int
    hash: int


class Loss(NamedTuple):
    """The tensor that `backward` was called on: `scale` times a mean or sum over the samples."""

    location: Location
    # One of "mean", "sum", "divided sum" (whose scale is relative to the mean), or "" if unknown.
    reduction: str
    scale: float
    scaled_at: tuple[Location, ...] = ()
    factors: tuple[float, ...] = ()  # The factor that each line of `scaled_at` applied.


@dataclass(eq=False)
class Step:
    """One optimizer step on one rank.

    Each array has one row per parameter: a random projection (see recording/tensor_summaries.py).
    """

    location: Location
    optimizer: int
    names: list[str]
    weights: np.ndarray  # Before the step.
    weights_after: np.ndarray | None  # Only for an optimizer's first step.
    local_grads: np.ndarray | None  # This rank's gradient, before any all-reduce.
    applied_grads: np.ndarray | None  # The gradient given to the optimizer, before clipping.
    reached_by_backward: list[bool]  # Per parameter: has any backward pass reached it?
    learning_rates: list[float]
    all_reduces: int | None  # How often these gradients were all-reduced.
    added_after_sync: bool  # True if a backward pass added to them after their last all-reduce.
    has_ddp: bool  # True if DDP wraps any of these parameters.
    losses: list[Loss]
    forwards: list[ForwardPass]
    draws: list[RandomDraw]
    loop_run: LoopRun | None  # The innermost loop.
    collectives: int  # The number of collective calls before this step.
    backwards: int


class StoredBatch(NamedTuple):
    path: Path
    is_collated: bool  # If not, the file holds the list of samples that collate_fn was given.


class StoredPass(NamedTuple):
    """The batches that a pass over a loader supplied before the first step."""

    location: Location
    batches: list[StoredBatch | None]  # None for a batch that could not be stored.


@dataclass(eq=False)
class FirstStep:
    """What another run needs to repeat the first Step, and to explain a different gradient."""

    passes: list[StoredPass]
    weights: dict[int, Path]  # Rank 0's parameters and buffers, by their order of use.
    losses: list[float]
    local_grads: np.ndarray  # A row for each backward pass, with all the parameters' projections.
    gather: Location | None  # Where features were all-gathered before a backward pass.
    epsilon: float  # The machine epsilon of the least precise parameter.
    needs_control: bool  # True if the step used BatchNorm, or random numbers other than dropout's.


@dataclass(eq=False)
class LoaderPass:
    """The start of one iteration over a DataLoader, such as an epoch or an evaluation."""

    number: int
    location: Location
    created_at: Location  # The line that created the loader.
    dataset: int  # The dataset's id(), which is the same in a forked worker.
    length: int | None  # In batches.
    sampler: str
    batch_size: int | None = None
    indices: np.ndarray | None = None  # The sampler's indices for the whole pass, up to a limit.
    has_all_indices: bool = False  # False if `indices` was cut off at the limit.
    in_order: bool = False
    dropped: int = 0  # The number of the sampler's indices that drop_last left out.
    reads_part: bool = False  # True if the sampler covers at most half of the dataset.
    sampler_holds_rank: bool = False  # True if one of the sampler's attributes equals the rank.
    # If the dataset is a Subset: a hash of the samples that it holds, and the line that made it.
    subset_hash: int | None = None
    subset_created_at: Location | None = None
    fingerprint: int | None = None  # Identifies the dataset (see recording/fingerprints.py).


@dataclass
class LoaderPassEnded:
    number: int
    batches: int
    forwards: int
    backwards: int
    was_truncated: bool
    sample_hashes: list[int] | None  # Of every sample, if a stream was read without training.
    reached_end: bool = False  # True if the loader ran out of batches.


@dataclass
class RandomFetch:
    """Fetching a batch consumed an RNG, as random augmentation does."""

    dataset: int
    rng_hashes: dict[str, int]  # A hash of the RNG state, for each library whose RNG was used.


@dataclass
class LoopEnded:
    """A loop that contained training steps has ended."""

    loop_run: LoopRun
    iterations: int
    length: int | None  # The number of iterations it would have had without truncation.
    was_truncated: bool
    may_end_early: bool
    is_innermost: bool
    skipped_to_last: bool = False  # After `iterations`, the loop also ran its last item.
    exits_are_recorded: bool = False  # Only branches that write BranchTested can end it early.


@dataclass
class RunPlanned:
    """The length of the real run, as far as a library's trainer knows it."""

    steps: int | None
    epochs: int | None


class Effect(Flag):
    """What a piece of the user's code can do."""

    COLLECTIVE = auto()
    SAVE = auto()
    EVALUATION = auto()
    TRAINING = auto()  # It takes part in a step, or starts an epoch.
    EXIT = auto()  # It leaves a loop.
    SKIP = auto()  # It skips the rest of an iteration.


@dataclass
class BranchTested:
    """An `if` was tested. Its conditions are the parts of the test that `and` joins."""

    location: Location
    loop: Location | None  # The loop that a `break` in it would leave.
    effects: list[Effect]  # Of the code that runs if the test is true, and if it is false.
    reads_loop_state: tuple[bool, ...]  # Per condition: does some loop assign what it reads?
    held: int  # The number of conditions that held before one failed.
    compared: list[tuple[int, float]]  # Each number that was compared, after its condition's index.
    running_loops: list[Location]
    steps: int

    def operands_of(self, condition: int) -> list[float]:
        return [value for index, value in self.compared if index == condition]


@dataclass
class CheckpointSaved:
    location: Location
    path: str
    has_wrapper_keys: bool | None  # None if no state dict was found in the saved object.
    after_training_began: bool
    callers: tuple[Location, ...] = ()  # The user's lines that led to `location`, innermost first.


@dataclass
class FileLookup:
    """Before training, the script opened a file, tested for one, or listed a folder."""

    path: str
    is_listing: bool


@dataclass(eq=False)
class StateSaved:
    """What a checkpoint holds, and where in its loops the script was when it saved it."""

    location: Location
    steps: int
    backwards: int
    loop_runs: list[LoopRun]
    loader_pass: int | None
    tensors: np.ndarray  # A projection of each tensor, except for an optimizer's.
    integers: set[int]
    schedules: list[int]  # A hash of each scheduler's future learning rates.


@dataclass
class CheckpointLoaded:
    """A resumed run called torch.load before its first step."""

    location: Location
    path: str
    has_optimizer: bool
    has_counter: bool


@dataclass(eq=False)
class TrainingState:
    """An optimizer's state before its first step, and before its first step after each save."""

    saved_at: int  # The number of steps before the latest save, or 0.
    names: list[str]
    weights: np.ndarray
    optimizer_state: np.ndarray
    schedules: list[int]


class TrainerPlan(NamedTuple):
    """How long a library's training loop means to run."""

    updates: int  # The number of optimizer steps.
    epochs: int  # 1 if the length is set in steps.
    may_end_early: bool = False
    is_stepped_per_epoch: bool = False  # True if it steps the scheduler once per epoch.


@dataclass
class Schedule:
    """Rank 0 is about to step a learning-rate scheduler for the first time."""

    number: int
    location: Location
    optimizer: int  # The id() of the optimizer's first parameter.
    outer_loops: set[LoopRun]  # The loops in which it was built, such as one over folds.
    has_argument: bool  # True if `step` is given an epoch or a metric.
    is_resumed: bool
    is_conditional: bool  # True if it is stepped in a branch such as `if step < warmup_steps`.
    trainer: TrainerPlan | None


@dataclass
class ScheduleForecast:
    scheduler: int
    rates: dict[int, float]  # The highest rate of any parameter group, by the number of steps.


@dataclass
class ScheduleTick:
    """Rank 0 stepped a scheduler, or an optimizer that has one."""

    optimizer: int
    scheduler: int | None  # None for a step of the optimizer.
    rate: float
    backwards: int
    iterations: dict[LoopRun, int]
    # For each way out of each enclosing loop, the distance of a counter from its limit, if known.
    exits: dict[Location, list[float | None]]
