"""Every exercise three ways: as the notebook has it, solved, and wrong in its usual ways."""

from pathlib import Path

import pytest

from ddp_tutorial.course.lessons import lessons_in, read_cells
from ddp_tutorial.notebook.exercises import check
from ddp_tutorial.notebook.exercises.judging import JUDGES
from support import ROOT

SOLUTIONS = ROOT / "notebooks/solutions"
SIZE = "dist.get_world_size()"
# A wrong answer is the solution with one piece of text replaced: (old, new, what the check says).
MISTAKES = {
    "one_step": [
        ("optimizer.zero_grad()", "", "never cleared"),
        ("optimizer.step()", "", "did not move"),
        ("), labels)", "), labels, reduction='sum')", "a sum"),
    ],
    "steps_in_an_epoch": [("= 16", "= 15", "drop_last"), ("= 16", "= 1000 / 64", "part of a step")],
    "global_mean": [
        (
            "values.sum(), torch.tensor(len(values))",
            "values.mean(), torch.tensor(1)",
            "ranks' means",
        ),
        ("dist.all_reduce(count)", "", "count is each rank's own"),
        ("total / count", "None", "returned [None, None, None]"),
    ],
    "swap": [
        ("return theirs", "return mine", "its own tensor"),
        ("    sending = ", "    dist.recv(theirs, src=other)\n    sending = ", "never finished"),
    ],
    "average_gradients": [
        (SIZE, "1", "summed, not averaged"),
        (SIZE, "2", "You divide by 2"),
        (SIZE, f"{SIZE} ** 2", "divided twice"),
        ("dist.all_reduce(parameter.grad)", "", "never added them up"),
        ("parameter.grad", "parameter.gradient", "AttributeError"),
    ],
    "my_samples": [
        ("seed(epoch)", "seed(0)", "same order"),
        ("seed(epoch)", "seed(epoch + dist.get_rank())", "twice, or never"),
        (f"[dist.get_rank() :: {SIZE}]", "", "not split"),
    ],
    "batches_for": [
        ("sampler.set_epoch(epoch)", "", "needs set_epoch"),
        (f" // {SIZE}", "", "global batch is 36"),
        ("sampler=sampler", "shuffle=True", "not split"),
    ],
    "steps_on_four_ranks": [("= 6", "= 21", "one process's"), ("= 6", "= 5", "251 samples")],
    "my_duties": [
        ('"LOCAL_RANK"', '"RANK"', "GPUs 2 and 3"),
        ('"RANK"', '"LOCAL_RANK"', "every node"),
    ],
    "rank_variables": [
        ("nodes * ranks_per_node", "nodes", "not nodes"),
        ("node * ranks_per_node +", "node +", "once each"),
    ],
    "where_to_resume": [
        ("divmod(steps_done,", "divmod(steps_done - 1,", "done twice"),
        ("divmod(steps_done, steps_per_epoch)", "steps_done // steps_per_epoch, 0", "repeat 8"),
    ],
    "agree_to_stop": [
        ("dist.all_reduce(votes)", "", "Only rank 2"),
        ("> 0", "== 3", "nobody stops"),
    ],
    "my_shards": [
        ("[worker::workers]", "", "Split by worker"),
        (f"[dist.get_rank() :: {SIZE}]", "", "Split by rank"),
    ],
    "safe_steps": [("MIN", "MAX", "no tenth batch"), ("MIN", "SUM", "the sum")],
    "from_slurm": [("NTASKS", "NNODES", "counts tasks"), ("PROCID", "NODEID", "job-wide")],
    "port_for": [(" % 10000", "", "1024 to 65535"), (" + job_id % 10000", "", "share a port")],
    "master_address": [
        (".{service}", "", "Only that pod"),
        ("{service}", "{job}", "Service's name"),
    ],
    "node_rank_flag": [
        ("$(JOB_COMPLETION_INDEX)", "${JOB_COMPLETION_INDEX}", "no shell"),
        ("$(JOB_COMPLETION_INDEX)", "0", "Both pods"),
    ],
    "agent_numbers": [
        ('"PET_NNODES"', '"WORLD_SIZE"', "wait for 12"),
        ('env["RANK"]', "0", "Pod 1 of 3"),
    ],
    "local_rank_anywhere": [
        ('("LOCAL_RANK", ', '("SLURM_LOCALID", "LOCAL_RANK", ', "inside srun"),
        ("int(env[name])", "env[name]", "That is text"),
    ],
    "throughput": [
        ("MAX", "SUM", "side by side"),
        ("dist.all_reduce(samples)", "", "one rank's samples"),
    ],
    "accumulate_quietly": [
        ("with model.no_sync():", "if True:", "4 all-reduces"),
        (" / len(pieces)", "", "4 times too large"),
    ],
    "replicas_agree": [
        ("in model.parameters()]", "in model.parameters()][:1]", "nobody noticed"),
        ("dist.all_reduce(lowest, op=dist.ReduceOp.MIN)", "", "All must know"),
    ],
    "loss_for_backward": [
        (f" * {SIZE}", "", "Too small"),
        (f".sum() * {SIZE} / count", ".mean()", "mean of means"),
    ],
    "my_slice_of_the_mean": [
        (f"mine / {SIZE}", "mine", "slices of the sum"),
        (f"mine / {SIZE}", "chunks[dist.get_rank()]", "No rank heard"),
    ],
    "whole_from_slices": [
        ("torch.cat", "torch.stack", "in rows"),
        (f" for _ in range({SIZE})]", f"] * {SIZE}", "one buffer"),
    ],
}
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


def test_every_exercise_is_covered():
    assert set(STUBS) == set(MISTAKES) == set(JUDGES) - {"capstone"}


@pytest.mark.parametrize("name", MISTAKES)
def test_untouched_solved_and_wrong(name):
    solution = (SOLUTIONS / f"{name}.py").read_text()
    assert verdict_on(name, STUBS[name]).status == "not yet"
    assert (verdict := verdict_on(name, solution)).status == "passed", verdict
    messages = set()
    for old, new, meaning in MISTAKES[name]:
        verdict = verdict_on(name, solution.replace(old, new))
        assert verdict.status == "wrong" and meaning in verdict.message, (new, verdict)
        messages.add(verdict.message)
    assert len(messages) == len(MISTAKES[name]) >= 2


@pytest.mark.parametrize(
    "old, new, failing",
    [
        ("", "", []),
        ("model(points", "model.module(points", ["The replicas agree", "The result equals one"]),
        ("Sampler(data)", "Sampler(data, rank=0)", ["The data is split"]),
        ("sampler.set_epoch(epoch)", "", ["It is reshuffled"]),
        ("loss.backward()", "(loss / 2).backward()", ["The result equals one"]),
        (f" // {SIZE}", "", ["The result equals one"]),
        (
            "dist.get_rank() == 0",
            "dist.barrier() or not __import__('time').sleep(dist.get_rank())",
            ["Only one"],
        ),
        ("model.module.state", "model.state", ["The checkpoint loads"]),
    ],
    ids=[
        "right",
        "unwrapped",
        "unsplit",
        "one order",
        "divided",
        "large batch",
        "all write",
        "prefix",
    ],
)
def test_the_capstone_names_each_fault_and_no_other(old, new, failing):
    Path("mon script.py").write_text((SOLUTIONS / "capstone.py").read_text().replace(old, new))
    verdict = check("capstone", "mon script.py")
    crosses = [line[2:] for line in verdict.message.splitlines() if line.startswith("✗")]
    assert verdict.status == ("wrong" if failing else "passed")
    assert len(crosses) == len(failing) and all(map(str.startswith, crosses, failing)), verdict
    assert verdict.message.count("✓") == 6 - len(failing)
