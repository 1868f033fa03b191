"""Copies of the templates, edited as a user would edit them, and ways to run them."""

import io
import json
import os
import random
import runpy
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

import pytest
import torch

from ddp_tutorial import RankError, launch
from ddp_tutorial.launching.shell import free_port
from support import SCRIPTS, load, words

TEMPLATES = SCRIPTS / "templates"
SINGLE = "train_single.py"
DDP = "train_ddp.py"
RESUMABLE = "train_resumable.py"
STREAMING = "train_streaming.py"
LM = "train_lm.py"
GUARD = '\nif __name__ == "__main__":'

# A model that is hard to resume: it has dropout, both kinds of BatchNorm, and a frozen layer.
AWKWARD_MODEL = """
def build_model():
    frozen = nn.Conv2d(1, 2, 3, stride=2).requires_grad_(False)
    head = nn.Linear(2 * 13 * 13, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.3)
    return nn.Sequential(frozen, nn.BatchNorm2d(2), nn.Flatten(), *head, nn.Linear(32, 10))
"""
# Datasets whose sizes leave a remainder, with augmentation that uses Python's RNG and torch's.
AWKWARD_DATA = """
import random

plain_data = build_data


class Augmented(torch.utils.data.Subset):
    __getitems__ = None

    def __getitem__(self, index):
        image, label = self.dataset[index]
        return image + 0.1 * random.random() * torch.randn_like(image), label


def build_data():
    train_set, test_set = plain_data()
    return Augmented(train_set, range(1025)), torch.utils.data.Subset(test_set, range(101))
"""
TINY_GPT = ("--width", 16, "--layers", 1, "--context", 32, "--batch-size", 2, "--warmup", 2)
GPT_WITH_DROPOUT = """
def build_model(args):
    model = GPT(256, args.context, args.width, args.layers, args.heads)
    model.blocks.append(nn.Dropout(0.2))
    return model
"""
AFTER_STEP = """
import itertools, signal, time
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)


def after_step(optimizer, *_):
    step, rank = next(steps), int(os.environ.get("RANK", 0))
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    {statement}


register_optimizer_step_post_hook(after_step)
"""


def edited(name, model="", data="", after_step="", path=None):
    """Write an edited copy of the template into the current folder, and return its path.

    `model` and `data` are source code to insert after the template's own definitions.
    `after_step` is one statement to run after each optimizer step. It may use `step` (counted from
    1 in each process), `rank`, `attempt`, `optimizer`, and the modules os, signal and time.
    """
    hook = AFTER_STEP.format(statement=after_step) if after_step else ""
    source = (TEMPLATES / name).read_text().replace(GUARD, f"{model}{data}{hook}\n{GUARD}")
    Path(path or name).write_text(source)
    return path or name


def imported(name):
    """A fresh copy of the template as a module, whose constants a test may change."""
    module = ModuleType(name)
    exec(compile((TEMPLATES / name).read_text(), name, "exec"), vars(module))
    return module


def paragraphs(count=60):
    rng = random.Random(0)
    words = ["été", "rank", "графика", "sum", "数", "of", "  indented\nline"]
    return [" ".join(rng.choices(words, k=rng.randint(1, 6))) for _ in range(count)]


def packed_bytes(documents):
    """The tokens that train_lm.py must make of these documents."""
    return list(("\0" + "\0".join(documents) + "\0").encode())


def tiny_lm_flags():
    """Write a text file, and return the flags that train a tiny GPT on it, in the folder `out`."""
    Path("mon livre.txt").write_text("\n\n".join(paragraphs()), encoding="utf-8")
    return ("--text", "mon livre.txt", *TINY_GPT, "--steps", 8, "--out", "out")


def generated(prompt, *flags):
    """What train_lm.py's --generate prints for the model in `out`, run in this process."""
    main = imported(LM).main.__wrapped__  # Its @record would replace pytest's fault handler.
    try:
        with redirect_stdout(io.StringIO()) as output:
            main(["--generate", prompt, "--device=cpu", "--out=out", *map(str, flags)])
    finally:
        torch.set_flush_denormal(False)  # main() turns it on for the whole process.
    return output.getvalue().removesuffix("\n")


def logged(folder, key):
    """The step and the value of each record in metrics.jsonl that has this key."""
    records = map(json.loads, Path(f"{folder}/metrics.jsonl").read_text().splitlines())
    return [(record["step"], record[key]) for record in records if key in record]


def first_samples(train_count, test_count):
    """Source code that shortens the template's datasets."""
    return f"""
full_data = build_data
def build_data():
    train_set, test_set = full_data()
    return TensorDataset(*train_set[:{train_count}]), TensorDataset(*test_set[:{test_count}])
"""


TINY_DATA = first_samples(256, 20)  # An epoch has 8 steps on one rank, and 4 on two.


def replace_once(script, old, new):
    source = Path(script).read_text()
    assert source.count(old) == 1, f"{script} should contain {old!r} once."
    Path(script).write_text(source.replace(old, new))


def ranks_for(name, distributed_ranks=2):
    return 1 if name == SINGLE else distributed_ranks


def call_main(script, *args):
    runpy.run_path(str(script))["main"](list(map(str, args)))


def call_main_alone(script, *args):
    """In a process that `launch` has started, run the script as plain python would."""
    for name in list(os.environ):
        if name.endswith(("RANK", "WORLD_SIZE")) or name.startswith(("MASTER_", "TORCHELASTIC_")):
            del os.environ[name]
    call_main(script, *args)


def on_warm_ranks(script, *args, ranks=2):
    """Call the script's main() with `launch`, which avoids torchrun's seconds of start-up time."""
    launch(lambda: runpy.run_path(str(script))["main"](list(map(str, args))), nprocs=ranks)


def error_on_warm_ranks(script, *args, ranks=2):
    """Run the script, which must fail, and return its error message."""
    with pytest.raises(RankError) as caught:
        on_warm_ranks(script, *args, ranks=ranks)
    return caught.value.summary


def two_nodes(script, *args, ranks_each=1):
    """The two-node commands from the templates' docstrings, with the rendezvous on loopback."""
    rendezvous = f"--master-addr=127.0.0.1 --master-port={free_port()}"
    agent = f"torchrun --nnodes=2 --nproc-per-node={ranks_each} {rendezvous}"
    return [f"{agent} --node-rank={node} {words(script, *args)}" for node in (0, 1)]


def two_restarting_nodes(script, *args):
    rendezvous = f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{free_port()}"
    agent = f"torchrun --nnodes=2 --max-restarts=2 --local-addr=127.0.0.1 {rendezvous}"
    return [f"{agent} {words(script, *args)}"] * 2


def kill_rank_1_once(after):
    """A statement for `after_step` that kills rank 1 after the given step, in one attempt only.

    It records the kill in a file, because the nodes do not agree on the restart count.
    """
    condition = f"(step, rank) == ({after}, 1) and not os.path.exists('killed')"
    return f"if {condition}: open('killed', 'w'); os.kill(os.getpid(), 9)"


def sharing_the_gpu(commands):
    """NCCL rejects two ranks on the same GPU of one host, so give each command its own host ID."""
    return [
        f"NCCL_HOSTID=host{node} NCCL_SOCKET_IFNAME=lo {command}"
        for node, command in enumerate(commands)
    ]


def assert_same_model(folder, reference_folder, atol=0):
    actual = load(f"{folder}/model.pt")
    expected = load(f"{reference_folder}/model.pt")
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def files_in(folder):
    """The contents of each file by its name, without hidden ones such as the lock."""
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def slow(*values):
    """A parameter set that runs only with --slow, because a quick one tests the same behaviour."""
    return pytest.param(*values, marks=pytest.mark.slow)
