"""The capstone's grader.

It records the learner's script as `ddp-tutorial check` does. Because the task fixes the data and
the model, the checker can replay all the batches in the original script, and not only the first.
"""

import pickle
import runpy
import tempfile
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddp_tutorial.checking.checker import build_report
from ddp_tutorial.checking.events import ScriptEnded, Step, StoredBatch
from ddp_tutorial.checking.experiments import record_run
from ddp_tutorial.checking.one_process import record_one_process
from ddp_tutorial.checking.plan import History, Plan, Replay, Truncation
from ddp_tutorial.checking.recording.stored_values import store
from ddp_tutorial.checking.recording.tensor_summaries import hash_samples
from ddp_tutorial.checking.rules.same_data import sample_hashes_of
from ddp_tutorial.checking.run import Run
from ddp_tutorial.course.exercises.grading import NotYet, Wrong, grader, require, weights
from ddp_tutorial.course.lessons import packaged_course

ORIGINAL = packaged_course() / "notebooks" / "workshop" / "spirals.py"
TIMEOUT_SECONDS = 90
AGREE = "The replicas agree"
SPLIT = "The data is split"
RESHUFFLED = "It is reshuffled"
MATCHES_ONE_PROCESS = "The result equals one process's"
ONE_WRITER = "Only one rank writes"
LOADS = "The checkpoint loads"
CRITERIA = (AGREE, SPLIT, RESHUFFLED, MATCHES_ONE_PROCESS, ONE_WRITER, LOADS)


@grader
def capstone(answer: str | Path) -> str:
    script = Path(answer)
    require(script.is_file(), f"There is no file {script}.")
    if script.read_bytes().split() == ORIGINAL.read_bytes().split():
        raise NotYet(f"Edit {script}, save it, and run this cell again.")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "model.pt")
        plan = Plan(
            script.absolute(),
            (str(checkpoint),),
            nodes=1,
            nproc_per_node=2,
            launcher="torchrun",
            timeout=TIMEOUT_SECONDS,
            truncation=Truncation.NONE,
        )
        with record_run(plan) as run:
            report = build_report(run)
            found = {finding["rule"] for finding in report["findings"]}
            if not (run.all_ranks_succeeded and run.steps and report.exit_code != 2):
                raise Wrong(f"Your script did not finish training on two ranks.\n\n{report}")
            problems = grade(run, found, run.overlay_path(checkpoint))
    lines = [
        f"✗ {criterion}: {problem}" if problem else f"✓ {criterion}"
        for criterion, problem in problems.items()
    ]
    if "wrong-gpu" in found:
        lines.append(
            "On GPUs, both ranks would use the same device. Choose the GPU by the local rank."
        )
    summary = "\n".join(["", *lines])
    require(not any(problems.values()), summary)
    return summary


def grade(run: Run, found: set[str], checkpoint: Path) -> dict[str, str]:
    """Map each criterion to a description of the problem, or to "" if the script meets it."""
    original = runpy.run_path(str(ORIGINAL))
    points, _ = original["make_data"]().tensors
    index_of = {hash_samples(point[None])[0]: index for index, point in enumerate(points)}
    hashes = [list(chain(*map(sample_hashes_of, step))) for step in run.steps]
    require(
        all(batch and index_of.keys() >= set(batch) for batch in hashes),
        "The model received inputs that are not in the original dataset. Keep the data as it is.",
    )
    batches = [[index_of[sample] for sample in batch] for batch in hashes]

    problems = dict.fromkeys(CRITERIA, "")
    if "replicas-differ" in found:
        problems[AGREE] = "the ranks' weights diverged. Does every forward pass go through DDP?"
    first_epoch = list(chain(*batches))[: len(points)]
    if sorted(first_epoch) != list(range(len(points))):
        problems[SPLIT] = "in one epoch, some samples were seen twice or not at all."
    steps_per_epoch = max(1, len(points) // len(batches[0]))
    if "same-order" in found or batches[:1] == batches[steps_per_epoch : steps_per_epoch + 1]:
        problems[RESHUFFLED] = "two epochs had the same order."
    with torch.random.fork_rng(devices=[]):
        model, _ = original["make_model_and_optimizer"]()
    problems[MATCHES_ONE_PROCESS] = steps_problem(run, batches, original)
    if not problems[MATCHES_ONE_PROCESS]:
        last_step, trained = train_original(run, batches, original)
        model.load_state_dict(trained)
        problems[MATCHES_ONE_PROCESS] = weights_problem(run.steps[-1][0], last_step)
    if "several-writers" in found:
        problems[ONE_WRITER] = "both ranks saved the checkpoint."
    elif not checkpoint.exists():
        problems[ONE_WRITER] = "no rank saved to the path given on the command line."
    problems[LOADS] = checkpoint_problem(
        checkpoint, model, knows_weights=not problems[MATCHES_ONE_PROCESS]
    )
    return problems


def steps_problem(run: Run, batches: list[list[int]], original: dict[str, Any]) -> str:
    batch_size, epochs = original["BATCH_SIZE"], original["EPOCHS"]
    if len(batches[0]) != batch_size:
        return f"the global batch size is {len(batches[0])}, but should be {batch_size}."
    expected = epochs * len(original["make_data"]()) // batch_size
    steps = run.ranks[0].events_of(ScriptEnded)[-1].steps
    if steps != expected:
        return f"the script took {steps} steps, but {epochs} epochs have {expected}."
    return ""


def train_original(
    run: Run, batches: list[list[int]], original: dict[str, Any]
) -> tuple[Step, dict[str, torch.Tensor]]:
    """Run the original script on the ranks' global batches. Return its last step and checkpoint."""
    dataset = original["make_data"]()
    steps_per_epoch = len(dataset) // original["BATCH_SIZE"]
    stored = {}
    for step, batch in enumerate(batches):
        path = store(run.scratch.first_step, dataset[batch])
        stored[divmod(step, steps_per_epoch)] = [StoredBatch(path, is_collated=True)]
    plan = replace(run.plan, script=ORIGINAL, history=History())  # It has its own timeout.
    with record_one_process(plan, Replay(weights={}, batches=stored)) as single:
        checkpoint = single.overlay_path(Path(plan.args[0]))
        require(checkpoint.exists(), f"{ORIGINAL.name} did not finish in one process. Try again.")
        steps = [step for log in single.logs.by_pid.values() for step in log.events_of(Step)]
        return steps[-1], torch.load(checkpoint, weights_only=True)


def weights_problem(actual: Step, expected: Step) -> str:
    # Sum over the parameters, so that their order in the script does not matter.
    if np.allclose(actual.weights.sum(axis=0), expected.weights.sum(axis=0), atol=2e-3):
        return ""
    return (
        "one process reaches different weights on the same batches. Are the gradients averaged "
        "exactly once?"
    )


def checkpoint_problem(checkpoint: Path, model: torch.nn.Module, knows_weights: bool) -> str:
    if not checkpoint.exists():
        return "no checkpoint was saved."
    trained = weights(model).clone()
    try:
        model.load_state_dict(torch.load(checkpoint, weights_only=True))
    except (OSError, RuntimeError, TypeError, EOFError, pickle.UnpicklingError):
        return "an unwrapped model cannot load it. Did you save the DDP wrapper's state dict?"
    if knows_weights and not torch.allclose(weights(model), trained, atol=1e-4):
        return "it does not hold the trained weights. Save after the last step."
    return ""
