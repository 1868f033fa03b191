import runpy

import pytest
import torch.distributed as dist

from ddp_tutorial.notebook.exercises import check
from support import ROOT


def test_the_solution_passes():
    solution = runpy.run_path(str(ROOT / "notebooks/solutions/average_gradients.py"))
    assert check("average_gradients", solution["average_gradients"]).status == "passed"


def test_untouched():
    def untouched(model):
        raise NotImplementedError

    assert check("average_gradients", untouched).status == "not yet"


@pytest.mark.parametrize("divisor, meaning", [(1, "summed"), (2, "divide by 2"), (9, "twice")])
def test_wrong_answers(divisor, meaning):
    def answer(model):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= divisor

    verdict = check("average_gradients", answer)
    assert verdict.status == "wrong" and meaning in verdict.message
