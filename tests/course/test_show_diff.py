"""show_diff, limited to some of a script's functions."""

from pathlib import Path

import pytest

from ddp_tutorial.course.display import show_diff
from ddp_tutorial.errors import UsageError


@pytest.fixture(autouse=True)
def two_scripts():
    Path("old.py").write_text("def train():\n    return 1\n\n\ndef log():\n    return 2\n")
    Path("new.py").write_text(
        "def log():\n    return 3\n\n\n@record\ndef train():\n    return 4\n\n\n"
        "class Timer:\n    pass\n"
    )


def changed_lines(*functions):
    diff = show_diff("old.py", "new.py", functions=functions)
    return [line for line in diff.splitlines()[2:] if line[0] in "+-" and line[1:]]


def test_it_shows_only_the_named_functions_wherever_they_are_in_the_file():
    assert changed_lines("train") == ["+@record", "-    return 1", "+    return 4"]


def test_a_definition_that_one_script_lacks_is_shown_whole():
    assert changed_lines("Timer") == ["+class Timer:", "+    pass"]


def test_a_name_that_neither_script_defines_is_refused():
    with pytest.raises(UsageError, match="`trian`"):
        changed_lines("train", "trian")
