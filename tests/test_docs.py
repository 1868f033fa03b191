"""The Python examples in the README and the reference run as they are written."""

import re
from pathlib import Path

import pytest

from ddp_tutorial import launch
from support import ROOT, load, torchrun


def python_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_example_trains_under_torchrun_and_resumes(capsys):
    (example,) = python_examples("README.md")
    Path("train.py").write_text(example)
    output = torchrun(2, "train.py")
    first, second = re.findall(r"Test accuracy: (\S+)", output)
    assert first == second and float(first) > 0.6

    capsys.readouterr()
    launch(exec, example.replace("epochs=3", "epochs=4"), {})
    assert "after step 96" in capsys.readouterr().out
    assert load("runs/first/snapshot.pt")["step"] == 128


@pytest.mark.slow
def test_the_reference_examples_run_in_order():
    namespace = {"__name__": "__main__"}
    for example in python_examples("docs/reference.md"):
        exec(example, namespace)
    assert namespace["last"]["test_accuracy"] > 0.5
    assert namespace["regressor"].weight.min() > 0.9
    assert namespace["local_samples"] == 2048
    assert "same-order" in namespace["report"]["passed"]
