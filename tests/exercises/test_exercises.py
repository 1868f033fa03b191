"""Every exercise as the notebook has it, solved in two ways, and wrong in its usual ways.

Each file in exercise_cases/ holds, for one module of judges:
- under each exercise's name, a right answer that owes nothing to the solution;
- ALSO_RIGHT: (old, new) replacements in the solution's text that leave it right;
- MISTAKES: (old, new, what the check says) replacements that make it wrong.
"""

import runpy
import time
from pathlib import Path

import pytest
import torch

from ddp_tutorial.course.exercises import check, grading
from ddp_tutorial.course.exercises.grading import GRADERS
from ddp_tutorial.course.lessons import lessons_in, read_cells
from support import ROOT

SOLUTIONS = ROOT / "notebooks/solutions"
CASES = Path(__file__).with_name("exercise_cases")
TESTED_APART = {"capstone", "gpu_job_file"}  # Their answers are files, and they have test files.
PREDICTIONS = {"steps_in_an_epoch", "steps_on_four_ranks", "node_rank_flag", "steps_until_decayed"}

OTHER_ANSWERS, ALSO_RIGHT, MISTAKES = {}, {}, {}
for part in sorted(set(CASES.glob("*.py")) - {CASES / "capstone.py"}):
    cases = runpy.run_path(str(part))
    OTHER_ANSWERS |= {name: cases[name] for name in cases["MISTAKES"]}
    ALSO_RIGHT |= cases.get("ALSO_RIGHT", {})
    MISTAKES |= cases["MISTAKES"]

STUBS = {
    cells[n + 1]["source"].split('check("')[1].split('"')[0]: cell["source"]
    for cells in map(read_cells, lessons_in(ROOT))
    for n, cell in enumerate(cells)
    if "exercise" in cell["tags"]
}


def verdict_on(name, source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return check(name, namespace[name])


def solution(name):
    return (SOLUTIONS / f"{name}.py").read_text(encoding="utf-8")


def edited_solution(name, old, new):
    assert old in solution(name)
    return solution(name).replace(old, new)


def each_edit(edits):
    return [
        pytest.param(name, *edit, id=f"{name}-{number}")
        for name in edits
        for number, edit in enumerate(edits[name])
    ]


def test_every_exercise_is_covered():
    assert set(STUBS) - TESTED_APART == set(MISTAKES) == set(GRADERS) - TESTED_APART
    for name, mistakes in MISTAKES.items():
        assert len({meaning for _, _, meaning in mistakes}) >= 2, name


@pytest.mark.parametrize("name", MISTAKES)
def test_untouched(name):
    assert verdict_on(name, STUBS[name]).status == "not yet"


@pytest.mark.parametrize("name", MISTAKES)
def test_two_right_answers_pass(name):
    for verdict in verdict_on(name, solution(name)), check(name, OTHER_ANSWERS[name]):
        assert verdict.status == "passed", verdict


@pytest.mark.parametrize("name, old, new", each_edit(ALSO_RIGHT))
def test_a_harmless_change_passes(name, old, new):
    verdict = verdict_on(name, edited_solution(name, old, new))
    assert verdict.status == "passed", verdict


@pytest.mark.parametrize("name, old, new, meaning", each_edit(MISTAKES))
def test_a_mistake_is_explained(name, old, new, meaning):
    verdict = verdict_on(name, edited_solution(name, old, new))
    assert verdict.status == "wrong" and meaning in verdict.message, verdict
    assert str(Path(grading.__file__).parent) not in verdict.message


@pytest.mark.parametrize("name", sorted(MISTAKES.keys() - PREDICTIONS))
@pytest.mark.slow
def test_a_result_of_the_wrong_kind_does_not_break_the_judge(name):
    for result in None, [[1, 2], ["three"]], torch.zeros(2, 7):
        verdict = check(name, lambda *_, result=result: result)
        assert verdict.status == "wrong" and "Your code failed" not in verdict.message, verdict


@pytest.mark.parametrize(
    "old, new, passed",
    [
        ("weight.register_post_accumulate_grad_hook(self.gradient_is_ready)", "pass", 1),
        ("super().__init__()", "super().__init__(); bucket_size = 1", 2),
        ("def no_sync", "def not_begun", 3),
    ],
)
def test_a_ddp_class_that_is_right_so_far_is_told_its_next_stage(old, new, passed):
    verdict = verdict_on("MyDDP", edited_solution("MyDDP", old, new))
    assert verdict.status == "not yet", verdict
    assert f"{passed} of 4 stages pass. Stage {passed + 1}" in verdict.message


def test_a_deadlock_is_shown_with_advice_that_can_be_followed(monkeypatch):
    monkeypatch.setattr(grading, "PATIENCE", 5)
    verdict = verdict_on("swap", edited_solution("swap", "dist.isend", "dist.send"))
    assert verdict.status == "wrong" and "never finished" in verdict.message
    assert "Ranks 0, 1 are at" in verdict.message and "inside send()" in verdict.message
    assert "every recv needs a send" in verdict.message
    assert "timeout" not in verdict.message and "grading.py" not in verdict.message


def test_a_right_answer_may_be_many_times_slower_than_usual():
    def slow_address(job, service):
        time.sleep(4)  # The judge calls it twice.
        return f"{job}-0.{service}"

    assert check("master_address", slow_address).status == "passed"


def test_a_check_leaves_the_notebooks_random_numbers_alone():
    before = torch.get_rng_state()
    assert verdict_on("loss_for_backward", solution("loss_for_backward")).status == "passed"
    assert torch.equal(torch.get_rng_state(), before)
