"""Records each pass over a DataLoader, and ends long passes early.

The sampler is read to its end when a pass begins, so the rules see the indices of the whole epoch
even though only a few batches are trained on.
"""

import ast
import itertools
import linecache
import os
import random
import weakref
from collections import Counter
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.weak import WeakIdKeyDictionary

from ddp_tutorial.checking.events import LoaderPass, LoaderPassEnded, RandomFetch
from ddp_tutorial.checking.recording.costs import loading_cost
from ddp_tutorial.checking.recording.effects import contains_yield
from ddp_tutorial.checking.recording.fingerprints import fingerprint, subset_hash, unwrap_subsets
from ddp_tutorial.checking.recording.loops import LoopHooks
from ddp_tutorial.checking.recording.tensor_summaries import (
    MAX_SAMPLES,
    digest,
    hash_samples,
    rng_hashes_by_library,
)
from ddp_tutorial.checking.recording.truncation import LoopMonitor
from ddp_tutorial.instrumenting.patching import Function, intercept
from ddp_tutorial.instrumenting.wording import Location

MAX_INDICES = 100_000
MAX_PASSES_PER_LOCATION = 12
MAX_CALLERS = 8
SEED_FUNCTIONS = [(torch, "manual_seed"), (np.random, "seed"), (random, "seed")]


@cache
def lines_that_expect_an_end(file: str) -> dict[int, bool]:
    """For each line that settles it, whether the code there can cope when its data runs out."""
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:
        return {}
    handles_stop = any(isinstance(node, ast.Name) and node.id == "StopIteration" for node in nodes)
    lines: dict[int, bool] = {}
    for node in nodes:
        if isinstance(node, ast.Call) and is_next(node.func):
            lines |= dict.fromkeys(lines_of(node), handles_stop)
        elif isinstance(node, ast.While | ast.For) and is_endless_generator(node):
            lines |= dict.fromkeys(lines_of(node)[1:], True)
    return lines


def is_next(function: ast.expr) -> bool:
    return getattr(function, "id", "") == "next" or getattr(function, "attr", "") == "__next__"


def lines_of(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def is_endless_generator(loop: ast.While | ast.For) -> bool:
    """Whether it is like `while True: yield from loader`, and so starts another pass."""
    if isinstance(loop, ast.While):
        return contains_yield(loop)
    function = ast.unparse(loop.iter.func) if isinstance(loop.iter, ast.Call) else ""
    return function in ("count", "itertools.count") and contains_yield(loop)


def may_end_pass(stack: tuple[Location, ...]) -> bool:
    """A script that calls next(), even by way of a generator, may not expect StopIteration."""
    answers = (lines_that_expect_an_end(file).get(line) for file, line in stack)
    return next((answer for answer in answers if answer is not None), True)


class ActivePass:
    """The state of a pass over a DataLoader that is in progress."""

    def __init__(
        self, number: int, location: Location, length: int | None, loops: LoopHooks
    ) -> None:
        self.number, self.length, self.loops, self.recorder = number, length, loops, loops.recorder
        self.monitor = LoopMonitor(loops.truncator, location, is_loader=True, length=length)
        self.batches, self.has_ended, self.is_recorded = 0, False, False
        self.pid, self.location = os.getpid(), location
        # If fetching calls a collective, all ranks must fetch the same number of batches.
        self.fetch_uses_collectives = False
        self.may_be_truncated = may_end_pass(self.recorder.stack(length=MAX_CALLERS))
        self.sample_hashes: list[int] | None = [] if length is None else None

    def add_samples(self, batch: Any) -> None:
        """A stream has no indices, so the samples of an evaluation are told apart by content."""
        if self.sample_hashes is None:
            return
        hashes = hash_samples(batch)
        is_complete = 0 < len(hashes) < MAX_SAMPLES and len(self.sample_hashes) < MAX_INDICES
        if is_complete and not self.monitor.work.backwards:
            self.sample_hashes += hashes
        else:
            self.sample_hashes = None

    def end(self, was_truncated: bool = False, reached_end: bool = False) -> None:
        if self.has_ended or self.pid != os.getpid():
            return
        self.has_ended = True
        recorder, work = self.recorder, self.monitor.work
        recorder.counts.loader_passes += 1
        self.loops.last_loader_length = self.length
        self.loops.last_loader_batches = self.batches
        self.loops.last_loader_was_truncated = was_truncated
        if recorder.loader_pass == self.number:
            recorder.loader_pass = None
        if self.is_recorded:
            hashes = None if was_truncated else self.sample_hashes
            ended = LoaderPassEnded(
                self.number, self.batches, work.forwards, work.backwards, was_truncated, hashes
            )
            ended.reached_end = reached_end
            recorder.write(ended)


class LoaderHooks:
    def __init__(self, loops: LoopHooks) -> None:
        self.loops, self.recorder = loops, loops.recorder
        self.numbers = itertools.count()
        self.passes_at: Counter[Location] = Counter()
        self.fetches: Counter[tuple[int, int]] = Counter()
        self.created_at = WeakIdKeyDictionary()
        intercept(DataLoader, "__init__")(self.build)
        intercept(Subset, "__init__")(self.build)
        intercept(DataLoader, "_get_iterator")(self.start_workers)
        intercept(_BaseDataLoaderIter, "_next_index")(self.next_index)
        intercept(_BaseDataLoaderIter, "__next__")(self.next_batch)
        intercept(_MapDatasetFetcher, "fetch")(self.fetch)
        intercept(_IterableDatasetFetcher, "fetch")(self.fetch)

    def build(self, original: Function, instance: object, /, *args: Any, **kwargs: Any) -> None:
        self.created_at[instance] = self.recorder.current_location()
        original(instance, *args, **kwargs)

    def start_workers(self, original: Function, loader: DataLoader) -> Any:
        """Start at most one worker for a map-style dataset: more would give the same batches."""
        requested = loader.num_workers
        if not isinstance(loader.dataset, IterableDataset):
            loader.num_workers = min(requested, 1)
        try:
            loader_iter = original(loader)
        finally:
            loader.num_workers = requested
        loader_iter.checked_created_at = self.created_at.get(loader)
        if isinstance(loader.dataset, Subset):
            loader_iter.checked_subset_at = self.created_at.get(loader.dataset)
        return loader_iter

    def next_index(self, original: Function, loader_iter: Any) -> Any:
        read_ahead(loader_iter)
        return original(loader_iter)

    def next_batch(self, original: Function, loader_iter: Any) -> Any:
        recorder = self.recorder
        if not recorder.in_top_level_code or get_worker_info() is not None:
            return original(loader_iter)
        if loader_iter._num_yielded == 0:
            loader_iter.checked_pass = self.begin_pass(loader_iter)
        current = getattr(loader_iter, "checked_pass", None)
        if current is None:
            return original(loader_iter)
        if current.has_ended:
            raise StopIteration
        if current.may_be_truncated and current.monitor.should_stop(current.batches):
            if (
                current.length is None
                and current.monitor.work.steps
                and not current.fetch_uses_collectives
            ):
                rest = self.loops.truncator.count_remaining(
                    current.location, lambda: original(loader_iter)
                )
                current.length = None if rest is None else current.batches + rest
            current.end(was_truncated=True)
            raise StopIteration
        recorder.in_fetch, collectives = True, recorder.counts.collectives
        try:
            batch = original(loader_iter)
            current.add_samples(batch)
        except StopIteration:
            current.end(reached_end=True)
            raise
        finally:
            recorder.in_fetch = False
        current.fetch_uses_collectives |= recorder.counts.collectives > collectives
        if not current.batches:
            current.monitor.batch_cost = loading_cost(batch)
        current.batches += 1
        recorder.counts.fetches += current.may_be_truncated
        recorder.loader_pass = current.number
        if current.monitor.work.backwards:
            self.loops.cut_training_pass = partial(current.end, was_truncated=True)
        return batch

    def begin_pass(self, loader_iter: Any) -> ActivePass:
        location, length = self.recorder.current_location(), length_of(loader_iter)
        current = ActivePass(next(self.numbers), location, length, self.loops)
        weakref.finalize(loader_iter, current.end).atexit = False
        self.passes_at[location] += 1
        if self.passes_at[location] <= MAX_PASSES_PER_LOCATION:
            current.is_recorded = True
            self.recorder.in_fetch = True
            try:
                self.recorder.write(describe_pass(loader_iter, current.number, location, length))
            finally:
                self.recorder.in_fetch = False
        return current

    def fetch(self, original: Function, fetcher: Any, indices: Any) -> Any:
        """Record which RNGs the first batch of each dataset consumes."""
        in_worker = get_worker_info() is not None
        self.recorder.in_fetch |= in_worker
        key = os.getpid(), id(fetcher.dataset)
        self.fetches[key] += 1
        if self.fetches[key] > 1 or (in_worker and get_worker_info().id > 0):  # type: ignore[union-attr]
            return original(fetcher, indices)
        before = rng_hashes_by_library()
        with watch_draws() as drawn_from:
            batch = original(fetcher, indices)
        advanced = {
            name: digest(f"{before[name]} {after}".encode())
            for name, after in rng_hashes_by_library().items()
            if name in drawn_from and after != before[name]
        }
        if advanced:
            owner = os.getppid() if in_worker else None
            self.recorder.write(RandomFetch(id(fetcher.dataset), advanced), owner)
        return batch


@contextmanager
def watch_draws() -> Iterator[set[str]]:
    """Collect the libraries whose RNG the block draws from. Seeding an RNG is not a draw."""
    drawn_from: set[str] = set()
    states = rng_hashes_by_library()

    def note_draws() -> None:
        now = rng_hashes_by_library()
        drawn_from.update(library for library in now if now[library] != states[library])

    def seed(original: Function, *args: Any, **kwargs: Any) -> Any:
        note_draws()
        result = original(*args, **kwargs)
        states.update(rng_hashes_by_library())
        return result

    with ExitStack() as patches:
        for module, name in SEED_FUNCTIONS:
            patches.callback(setattr, module, name, getattr(module, name))
            intercept(module, name)(seed)
        yield drawn_from
    note_draws()


def length_of(loader_iter: Any) -> int | None:
    if isinstance(loader_iter._dataset, IterableDataset):
        return None
    try:
        return len(loader_iter)
    except (TypeError, NotImplementedError):
        return None


def read_ahead(loader_iter: Any) -> None:
    """Read the pass's indices from the sampler now, and replay them as the loader asks for them."""
    is_done = loader_iter._sampler_iter is getattr(loader_iter, "checked_indices", None)
    if is_done or isinstance(loader_iter._dataset, IterableDataset):
        return
    ahead, count, rest = [], 0, loader_iter._sampler_iter
    for batch in rest:
        ahead.append(batch)
        count += count_keys(batch)
        if count >= MAX_INDICES:
            break
    loader_iter.checked_batches, loader_iter.checked_all_indices = ahead, count < MAX_INDICES
    following = () if loader_iter.checked_all_indices else rest
    loader_iter._sampler_iter = loader_iter.checked_indices = itertools.chain(ahead, following)


def count_keys(batch: Any) -> int:
    if is_seeded_batch(batch):
        return len(batch[1])
    if isinstance(batch, list | tuple):  # np.ndim() fails if the keys differ in length.
        return len(batch)
    return len(batch) if hasattr(batch, "__len__") and np.ndim(batch) else 1


def is_seeded_batch(batch: Any) -> bool:
    return type(batch) is tuple and [type(part) for part in batch] == [int, list]


def unwrap_seeds(dataset: Any, batches: list[Any]) -> tuple[Any, list[Any]]:
    """Look through a wrapper that is given (seed, indices) for each batch, as in the templates.

    A number that repeats is not a seed. It may choose between datasets, which share their indices.
    """
    is_wrapper = hasattr(dataset, "dataset") and all(map(is_seeded_batch, batches))
    if is_wrapper and len({seed for seed, _ in batches}) == len(batches):
        return dataset.dataset, [indices for _, indices in batches]
    return dataset, batches


def describe_pass(
    loader_iter: Any, number: int, location: Location, length: int | None
) -> LoaderPass:
    read_ahead(loader_iter)
    sampler = getattr(loader_iter._index_sampler, "sampler", loader_iter._index_sampler)
    created_at = getattr(loader_iter, "checked_created_at", None) or location
    loader_pass = LoaderPass(
        number, location, created_at, id(loader_iter._dataset), length, type(sampler).__name__
    )
    ahead = getattr(loader_iter, "checked_batches", None)
    if not ahead:
        return loader_pass
    dataset, ahead = unwrap_seeds(loader_iter._dataset, ahead)
    try:
        with torch._C.DisableTorchFunction():
            listed = [np.asarray(batch).reshape(-1) for batch in ahead]
        indices = np.concatenate(listed)
        if indices.dtype.kind not in "iu":
            return loader_pass
        # The padding at the end restarts from the first index.
        first_half = indices[: len(indices) // 2 + 1]
        loader_pass.in_order = bool((np.diff(first_half) > 0).all())
        is_complete = loader_iter.checked_all_indices and isinstance(dataset, Sized)
        loader_pass.reads_part = is_complete and 2 * len(indices) <= len(dataset) + 1
        loader_pass.subset_hash = subset_hash(dataset)
        dataset, loader_pass.indices = unwrap_subsets(dataset, indices)
    except (ValueError, TypeError, IndexError):  # A sampler may yield keys that are not ints.
        return loader_pass
    loader_pass.subset_created_at = getattr(loader_iter, "checked_subset_at", None)
    numbers = [value for value in getattr(sampler, "__dict__", {}).values() if type(value) is int]
    loader_pass.sampler_holds_rank = dist.is_initialized() and dist.get_rank() in numbers
    loader_pass.batch_size = len(listed[0])
    loader_pass.has_all_indices = loader_iter.checked_all_indices
    if loader_pass.has_all_indices and getattr(loader_iter._index_sampler, "drop_last", False):
        with suppress(TypeError, NotImplementedError):
            loader_pass.dropped = max(len(sampler) - len(indices), 0)
    loader_pass.fingerprint = fingerprint(dataset)
    return loader_pass
