"""Each planted bottleneck is named first, with the user's line."""

from importlib.util import find_spec

import pytest

from ddp_tutorial import profile_script
from ddp_tutorial.errors import UsageError
from support import require
from support.profiling import PLAIN_LOOP, PLANTED, assert_named_first

RULES = ["input-bound", "straggler", "communication-bound", "between-steps"]
TRAINER = PLANTED / "trainer.py"


def samples_per_step(report):
    return report["samples_per_second"] * report["step_seconds"]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "script", [PLAIN_LOOP, pytest.param(TRAINER, marks=pytest.mark.slow)], ids=["loop", "trainer"]
)
def test_the_planted_bottleneck_is_named_first(script, rule):
    report = profile_script(script, [rule], steps=4)
    assert_named_first(report, rule, script)
    assert report["steps"] == 4 and samples_per_step(report) == pytest.approx(2 * 4)
    if rule == "straggler":
        phase = "in the forward pass" if script == PLAIN_LOOP else "between steps"
        message = report["findings"][0]["message"]
        assert "wait for rank 1" in message and phase in message


@pytest.mark.slow
@pytest.mark.parametrize("no_sync", [False, True])
def test_accumulation_is_told_to_use_no_sync_only_if_it_does_not(no_sync):
    args = ["communication-bound", "--accumulate=2", *["--no-sync=yes"] * no_sync]
    report = profile_script(PLAIN_LOOP, args, steps=3)
    assert_named_first(report, "communication-bound", PLAIN_LOOP)
    assert samples_per_step(report) == pytest.approx(2 * 2 * 4)
    finding = report["findings"][0]
    assert ("all-reduces the gradients 2 times" in finding["message"]) != no_sync
    assert no_sync or finding["gain"] <= 1 / 2  # One of the two all-reduces has to stay.


@pytest.mark.slow
def test_accelerate_with_accumulation():
    require(find_spec("accelerate"), "accelerate")
    report = profile_script(PLANTED / "accelerated.py", steps=3)
    assert_named_first(report, "input-bound", PLANTED / "accelerated.py")
    assert samples_per_step(report) == pytest.approx(2 * 2 * 4)


@pytest.mark.slow
def test_a_script_that_starts_its_own_ranks():
    script = PLANTED / "spawning.py"
    with pytest.raises(UsageError, match="starts its own ranks.*--nproc-per-node 1"):
        profile_script(script, ["--fork"], nproc_per_node=2)
    report = profile_script(script, nproc_per_node=1, steps=3)
    assert_named_first(report, "between-steps", script)
    assert [row["rank"] for row in report["table"]] == [0, 1]
