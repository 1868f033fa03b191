"""The capstone's grader, which runs each script on two ranks."""

from pathlib import Path

import pytest

from ddp_tutorial.course.exercises import check
from support import ROOT
from support.checking import parametrize_cases

SOLUTIONS = ROOT / "notebooks/solutions"
SIZE = "dist.get_world_size()"


@pytest.mark.slow
def test_a_script_that_averages_gradients_manually_passes():
    verdict = check("capstone", Path(__file__).with_name("exercise_cases") / "capstone.py")
    assert verdict.status == "passed", verdict


@parametrize_cases(
    "old, new, failing",
    {
        "correct": ("", "", []),
        "bypasses_ddp": (
            "model(points",
            "model.module(points",
            ["The replicas agree", "The result equals one"],
        ),
        "data_not_split": ("Sampler(data)", "Sampler(data, rank=0)", ["The data is split"]),
        "no_set_epoch": ("sampler.set_epoch(epoch)", "", ["It is reshuffled"]),
        "loss_divided": ("loss.backward()", "(loss / 2).backward()", ["The result equals one"]),
        "other_momentum": ("momentum=0.8", "momentum=0.79", ["The result equals one"]),
        "batch_too_large": (f" // {SIZE}", "", ["The result equals one"]),
        "all_ranks_save": (
            "dist.get_rank() == 0",
            "dist.barrier() or not __import__('time').sleep(dist.get_rank())",
            ["Only one"],
        ),
        "wrapper_saved": ("model.module.state", "model.state", ["The checkpoint loads"]),
    },
    quick=["correct", "batch_too_large"],
)
def test_each_bug_fails_only_its_own_criteria(old, new, failing):
    Path("mon script.py").write_text((SOLUTIONS / "capstone.py").read_text().replace(old, new))
    verdict = check("capstone", "mon script.py")
    crosses = [line[2:] for line in verdict.message.splitlines() if line.startswith("✗")]
    assert verdict.status == ("wrong" if failing else "passed")
    assert len(crosses) == len(failing) and all(map(str.startswith, crosses, failing)), verdict
    assert verdict.message.count("✓") == 6 - len(failing)


SAVE = "    if dist.get_rank() == 0:\n        torch.save(model.module.state_dict(), checkpoint)\n"
EPOCHS = "    for epoch in range(EPOCHS):\n"
PRINT = '        print(f"epoch {epoch}: loss {loss.item():.3f}")\n'
FORWARD = "print(model.module(data.tensors[0]).argmax(1).eq(data.tensors[1]).sum())\n"


@parametrize_cases(
    "edits, complaint",
    {
        "extra_forward_passes": (
            {
                EPOCHS: f"    {FORWARD}{EPOCHS}",
                PRINT: f"        if dist.get_rank() == 0:\n            {FORWARD}",
            },
            None,
        ),
        "barrier_on_rank_0": (
            {PRINT: "        if dist.get_rank() == 0:\n            dist.barrier()\n"},
            "0: barrier at",
        ),
        "no_save": (
            {"dist.get_rank() == 0": 'os.environ["RANK"] == 0'},
            "✗ Only one rank writes: no rank",
        ),
        "early_save": ({SAVE: "", EPOCHS: SAVE + EPOCHS}, "does not hold the trained weights"),
        "too_few_epochs": ({"range(EPOCHS)": "range(3)"}, "36 steps, but 12 epochs have 144"),
        "too_many_epochs": ({"range(EPOCHS)": "range(24)"}, "288 steps, but 12 epochs have 144"),
        "other_data": (
            {"4 * radius": "5 * radius", "range(EPOCHS)": "range(1)"},
            "Keep the data as it is",
        ),
        "crash": ({"loss.backward()": "loss.backwards()"}, "AttributeError"),
    },
    quick=["crash"],
)
def test_the_grader_looks_at_the_whole_run(edits, complaint):
    text = (SOLUTIONS / "capstone.py").read_text()
    for old, new in edits.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    Path("mine.py").write_text(text)
    verdict = check("capstone", "mine.py")
    assert verdict.status == ("wrong" if complaint else "passed"), verdict
    assert (complaint or "✓") in verdict.message
