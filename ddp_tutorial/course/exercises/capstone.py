"""The capstone's judge. It watches the learner's script as `ddp-tutorial check` does, and then
holds it to what only this task knows: the data, the model, and the steps of one process."""

import pickle
import runpy
import tempfile
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddp_tutorial.checking.checker import observe, report_on
from ddp_tutorial.checking.evidence import Run
from ddp_tutorial.checking.plan import Cutting, Plan
from ddp_tutorial.checking.rules.same_data import rows_of
from ddp_tutorial.checking.watching.sketches import row_hashes, sketches
from ddp_tutorial.course.exercises.grading import NotYet, Wrong, grader, require, weights
from ddp_tutorial.course.lessons import packaged_course

ORIGINAL = packaged_course() / "notebooks" / "workshop" / "spirals.py"
PATIENCE = 90
AGREE = "The replicas agree"
SPLIT = "The data is split"
RESHUFFLED = "It is reshuffled"
LIKE_ONE = "The result equals one process's"
ONE_WRITER = "Only one rank writes"
LOADS = "The checkpoint loads"
POINTS = (AGREE, SPLIT, RESHUFFLED, LIKE_ONE, ONE_WRITER, LOADS)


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
            timeout=PATIENCE,
            cutting=Cutting.NEVER,
        )
        with observe(plan) as run:
            report = report_on(run)
            found = {finding["rule"] for finding in report["findings"]}
            if not (run.all_ended_well and run.steps and report.exit_code != 2):
                raise Wrong(f"Your script did not train to its end on two ranks.\n\n{report}")
            points = examine(run, found, run.written(checkpoint))
    lines = [f"✗ {point}: {fault}" if fault else f"✓ {point}" for point, fault in points.items()]
    if "wrong-gpu" in found:
        lines.append("On GPUs, both ranks would take the same one. Choose it by the local rank.")
    summary = "\n".join(["", *lines])
    require(not any(points.values()), summary)
    return summary


def examine(run: Run, found: set[str], checkpoint: Path) -> dict[str, str]:
    """For each point, what is wrong; nothing if it holds."""
    original = runpy.run_path(str(ORIGINAL))
    points, _ = original["make_data"]().tensors
    number_of = {row_hashes(point[None])[0]: number for number, point in enumerate(points)}
    hashes = [list(chain(*map(rows_of, step))) for step in run.steps]
    require(
        all(batch and number_of.keys() >= set(batch) for batch in hashes),
        "The model was given something other than the script's points. Keep the data as it is.",
    )
    batches = [[number_of[row] for row in batch] for batch in hashes]

    faults = dict.fromkeys(POINTS, "")
    if "replicas-differ" in found:
        faults[AGREE] = "they ended apart. Does every forward pass go through DDP?"
    first_epoch = list(chain(*batches))[: len(points)]
    if sorted(first_epoch) != list(range(len(points))):
        faults[SPLIT] = "in an epoch, some samples were seen twice or never."
    steps_an_epoch = max(1, len(points) // len(batches[0]))
    if "same-order" in found or batches[:1] == batches[steps_an_epoch : steps_an_epoch + 1]:
        faults[RESHUFFLED] = "two epochs had the same order."
    model, faults[LIKE_ONE] = compare_with_one_process(run, batches, original)
    if "several-writers" in found:
        faults[ONE_WRITER] = "both ranks saved the checkpoint."
    elif not checkpoint.exists():
        faults[ONE_WRITER] = "no rank saved to the path on the command line."
    faults[LOADS] = checkpoint_fault(checkpoint, model, knows_weights=not faults[LIKE_ONE])
    return faults


def compare_with_one_process(
    run: Run, batches: list[list[int]], original: dict[str, Any]
) -> tuple[torch.nn.Module, str]:
    """Train on the very batches that the ranks had between them. Returns the model, and a fault."""
    points, labels = original["make_data"]().tensors
    with torch.random.fork_rng(devices=[]):
        model, optimizer = original["make_model_and_optimizer"]()
    for batch in batches:
        before_last_step = sketches(list(model.parameters()))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points[batch]), labels[batch]).backward()
        optimizer.step()

    batch_size, epochs = original["BATCH_SIZE"], original["EPOCHS"]
    steps = epochs * len(points) // batch_size
    if len(batches[0]) != batch_size:
        return model, f"the global batch is {len(batches[0])}, not {batch_size}."
    # Added up, so that the order in which a script lists its weights does not matter.
    theirs, ours = run.steps[-1][0].weights.sum(axis=0), before_last_step.sum(axis=0)
    if not np.allclose(theirs, ours, atol=2e-3):
        return model, "the same batches give it other weights. Are gradients averaged, once?"
    if len(batches) != steps:
        return model, f"it took {len(batches)} steps, but {epochs} epochs have {steps}."
    return model, ""


def checkpoint_fault(checkpoint: Path, model: torch.nn.Module, knows_weights: bool) -> str:
    if not checkpoint.exists():
        return "there is none."
    trained = weights(model).clone()
    try:
        model.load_state_dict(torch.load(checkpoint, weights_only=True))
    except (OSError, RuntimeError, TypeError, EOFError, pickle.UnpicklingError):
        return "a plain model cannot load it. Did you save the wrapper?"
    if knows_weights and not torch.allclose(weights(model), trained, atol=1e-4):
        return "it does not hold the trained weights. Save after the last step."
    return ""
