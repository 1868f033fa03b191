"""Runs `check_script` on edited copies of the small correct scripts in tests/checking/scripts."""

import re
import textwrap
from pathlib import Path

import pytest

from ddp_tutorial import check_script
from ddp_tutorial.checking import job
from support import ROOT

BASES = ROOT / "tests/checking/scripts"
LAUNCH_OPTIONS = {
    "on_slurm": {"launcher": "slurm"},
    "validated": {"nodes": 1},
    # Only two processes, because each of them has to import torch.
    "spawned": {"launcher": "python", "nodes": 1, "nproc_per_node": 2},
}

# These edits are shared by the buggy and the correct scripts.
# For classic.py: each rank shuffles its own subset of the data.
OWN_SHARDS = {
    "sampler = DistributedSampler(train_set, num_replicas=size, rank=rank)": (
        "shard = torch.utils.data.Subset(train_set, range(rank, len(train_set), size))"
    ),
    "DataLoader(train_set, BATCH, sampler=sampler,": "DataLoader(shard, BATCH, shuffle=True,",
    "sampler.set_epoch(epoch)": "",
}
# One extra sample gives rank 0 one extra batch.
UNEVEN_SHARDS = OWN_SHARDS | {"make_data(512)": "make_data(513)"}
# For manual.py: windows of one long series, drawn with replacement.
RANDOM_WINDOWS = {
    "torch.randn(512, 8, generator=shared)": "torch.randn(519, generator=shared).unfold(0, 8, 1)",
    "global_batch[rank::size]": "torch.randint(len(inputs), (BATCH,))",
}


def shuffled_stream(passes):
    """An edit of classic.py: each rank streams all the data, in an order of its own."""
    return {
        "sampler = DistributedSampler(train_set, num_replicas=size, rank=rank)": f"""
            import itertools

            class Stream(torch.utils.data.IterableDataset):
                def __iter__(self):
                    for number in {passes}:
                        generator = torch.Generator().manual_seed(number * size + rank)
                        yield from (train_set[i] for i in torch.randperm(512, generator=generator))
        """,
        "DataLoader(train_set, BATCH, sampler=sampler,": "DataLoader(Stream(), BATCH,",
        "sampler.set_epoch(epoch)": "",
        "range(2)": "range(1)",
    }


def parametrize_cases(argnames, cases, quick):
    """Parametrize a test with {id: arguments}. Only the ids in `quick` run without --slow."""
    assert set(quick) <= set(cases)
    params = [
        pytest.param(*arguments, id=name, marks=() if name in quick else pytest.mark.slow)
        for name, arguments in cases.items()
    ]
    return pytest.mark.parametrize(argnames, params)


def detect_hangs_sooner(monkeypatch):
    """Shorten the checker's wait before it decides that blocked ranks have hung."""
    monkeypatch.setattr(job, "HANG_SECONDS", 2)


def edited(base, edits):
    """Return the base script with each {old: new} edit applied, at the old line's indentation."""
    text = (BASES / f"{base}.py").read_text()
    for old, new in edits.items():
        assert text.count(old) == 1, f"{old!r} is in {base}.py {text.count(old)} times"
        line_start = text.rfind("\n", 0, text.index(old)) + 1
        indent = re.match(" *", text[line_start:]).group()
        lines = textwrap.dedent(new).strip().splitlines()
        text = text.replace(old, f"\n{indent}".join(lines))
    return text


def check_edited(base, edits):
    """Write an edited script in the current folder, and return its path and its report."""
    script = Path(f"{base}.py").resolve()
    script.write_text(edited(base, edits))
    return script, check_script(script, **LAUNCH_OPTIONS.get(base, {}))
