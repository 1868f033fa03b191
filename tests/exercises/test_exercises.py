"""Grade every exercise unsolved, solved in two ways, and with its common mistakes.

Each file in exercise_cases/ belongs to the grader module of the same name, and holds:
- under each exercise's name, a right answer that is written differently from the solution;
- ALSO_RIGHT: (old, new) replacements in the solution's text that keep it right;
- MISTAKES: (old, new, expected feedback) replacements that make it wrong.

Without --slow, each exercise is graded with its solution and with its first mistake.
"""

import runpy
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from ddp_tutorial.course.exercises import check, grading, load_graders
from ddp_tutorial.course.lessons import lessons_in, read_cells
from support import ROOT

SOLUTIONS = ROOT / "notebooks/solutions"
CASES = Path(__file__).with_name("exercise_cases")
TESTED_ELSEWHERE = {"capstone", "gpu_job_file"}  # Each has a test file of its own.
PREDICTIONS = {"steps_in_an_epoch", "steps_on_four_ranks", "node_rank_flag", "steps_until_decayed"}

ALTERNATIVES = {}
ALSO_RIGHT = {}
MISTAKES = {}
for path in sorted(set(CASES.glob("*.py")) - {CASES / "capstone.py"}):
    cases = runpy.run_path(str(path))
    ALTERNATIVES |= {name: cases[name] for name in cases["MISTAKES"]}
    ALSO_RIGHT |= cases.get("ALSO_RIGHT", {})
    MISTAKES |= cases["MISTAKES"]

# The source of each exercise cell, under the name in the check("...") cell that follows it.
STUBS = {
    cells[index + 1]["source"].split('check("')[1].split('"')[0]: cell["source"]
    for cells in map(read_cells, lessons_in(ROOT))
    for index, cell in enumerate(cells)
    if "exercise" in cell["tags"]
}


def grade(name, source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return check(name, namespace[name])


def solution(name):
    return (SOLUTIONS / f"{name}.py").read_text(encoding="utf-8")


def edited_solution(name, old, new):
    assert old in solution(name)
    return solution(name).replace(old, new)


def each_edit(edits):
    """One test for each edit. Only the first edit of each exercise runs without --slow."""
    return [
        pytest.param(name, *edit, id=f"{name}-{index}", marks=[pytest.mark.slow] if index else [])
        for name in edits
        for index, edit in enumerate(edits[name])
    ]


def test_every_exercise_has_a_grader_and_test_cases():
    assert set(STUBS) - TESTED_ELSEWHERE == set(MISTAKES) == set(load_graders()) - TESTED_ELSEWHERE
    for name, mistakes in MISTAKES.items():
        assert len({feedback for _, _, feedback in mistakes}) >= 2, name


# test_lessons.py checks every other stub, as it counts the "Not yet"s in each executed lesson.
@pytest.mark.parametrize("name", ["steps_in_an_epoch", "one_step", "swap", "MyDDP"])
def test_an_unedited_stub_is_not_yet_solved(name):
    assert grade(name, STUBS[name]).status == "not yet"


@pytest.mark.parametrize("name", MISTAKES)
def test_the_solution_passes_and_leaves_the_notebooks_rng_state_alone(name):
    rng_state = torch.get_rng_state()
    verdict = grade(name, solution(name))
    assert verdict.status == "passed", verdict
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.slow
@pytest.mark.parametrize("name", MISTAKES)
def test_an_alternative_answer_passes(name):
    verdict = check(name, ALTERNATIVES[name])
    assert verdict.status == "passed", verdict


@pytest.mark.slow
@pytest.mark.parametrize("name, old, new", each_edit(ALSO_RIGHT))
def test_a_harmless_change_to_the_solution_passes(name, old, new):
    verdict = grade(name, edited_solution(name, old, new))
    assert verdict.status == "passed", verdict


@pytest.mark.parametrize("name, old, new, feedback", each_edit(MISTAKES))
def test_a_mistake_is_explained(name, old, new, feedback):
    verdict = grade(name, edited_solution(name, old, new))
    assert verdict.status == "wrong" and feedback in verdict.message, verdict
    assert str(Path(grading.__file__).parent) not in verdict.message


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(MISTAKES.keys() - PREDICTIONS))
def test_a_result_of_the_wrong_type_does_not_crash_the_grader(name):
    for result in None, [[1, 2], ["three"]], torch.zeros(2, 7):
        verdict = check(name, lambda *_, result=result: result)
        assert verdict.status == "wrong" and "Your code failed" not in verdict.message, verdict


@pytest.mark.parametrize(
    "old, new, passed",
    [
        ("param.register_post_accumulate_grad_hook(self.on_gradient_ready)", "pass", 1),
        ("super().__init__()", "super().__init__(); bucket_size = 1", 2),
        ("def no_sync", "def not_started", 3),
    ],
    ids=["hooks", "buckets", "no_sync"],
)
def test_a_partly_written_ddp_class_is_told_its_next_stage(old, new, passed):
    verdict = grade("MyDDP", edited_solution("MyDDP", old, new))
    assert verdict.status == "not yet", verdict
    assert f"{passed} of 4 stages pass. Stage {passed + 1}" in verdict.message


def test_a_deadlock_is_reported_with_the_stacks_and_advice_that_a_learner_can_follow(monkeypatch):
    monkeypatch.setattr(grading, "TIMEOUT", 3)
    verdict = grade("swap", edited_solution("swap", "dist.isend", "dist.send"))
    assert verdict.status == "wrong" and "never finished" in verdict.message
    assert "Ranks 0, 1 are at" in verdict.message and "inside send()" in verdict.message
    assert "every recv needs a send" in verdict.message
    assert "timeout" not in verdict.message and "grading.py" not in verdict.message


def test_an_answer_gets_the_20_seconds_that_lesson_02_promises(monkeypatch):
    launch = Mock(wraps=grading.launch)
    monkeypatch.setattr(grading, "launch", launch)
    assert grade("master_address", solution("master_address")).status == "passed"
    assert launch.call_args.kwargs["timeout"] == 20
