"""Troubleshooting quotes the errors that torch really gives, and its fixes work."""

import argparse
import ctypes
import os
import pickle
import re
import shlex
import signal
import socket
import subprocess
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ddp_tutorial import launch
from support import ROOT, eventually, linux, require

PAGE = (ROOT / "docs/troubleshooting.md").read_text()
ENTRIES = dict(re.findall(r"^### (.*?)\n(.*?)(?=^##|\Z)", PAGE, re.DOTALL | re.MULTILINE))
SHORT_TIMEOUT = timedelta(seconds=0.2)


def assert_quoted(heading, error):
    """The entry's block quote, or else its heading, is in the error. `...` matches anything."""
    quote = " ".join(re.findall(r"^> (.*)", ENTRIES[heading], re.MULTILINE)).strip("`") or heading
    pattern = ".*".join(re.escape(part.strip()) for part in quote.split("..."))
    assert re.search(pattern, error, re.DOTALL), f"The page quotes {quote!r}, but got {error!r}."


def error_of(example, *args):
    try:
        example(*args)
    except Exception as error:
        return str(error)
    return ""


def test_every_entry_has_a_cause_a_fix_and_a_lesson():
    assert len(ENTRIES) == PAGE.count("\n### ")
    for heading, text in ENTRIES.items():
        lessons = re.findall(r"\]\(\.\./(notebooks/\w+\.ipynb)", text)
        assert "**Cause:**" in text and "**Fix:**" in text, heading
        assert lessons and all((ROOT / lesson).exists() for lesson in lessons), heading


def test_links_into_the_page_name_a_heading():
    headings = re.findall(r"^#+ (.*)", PAGE, re.MULTILINE)
    anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    links = set(re.findall(r"\]\(#(.*?)\)", PAGE))
    for pattern in ("*.md", "docs/*.md", "notebooks/*.ipynb", "notebooks/slides/*.md"):
        for path in ROOT.glob(pattern):
            links.update(re.findall(r"troubleshooting\.md#([\w-]+)", path.read_text()))
    assert "late-and-replaced-nodes" in links and links <= anchors


# Each example runs on two ranks. It has the bug, or with `fixed` it follows the page's advice.


def use_the_group_too_early(fixed):
    if fixed:
        dist.init_process_group("gloo")
    torch.utils.data.DistributedSampler(range(4))


def start_without_torchrun(fixed):
    if not fixed:
        del os.environ["RANK"]
    dist.init_process_group("gloo")


def connect_to_the_wrong_port(fixed):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with socket.socket() as reserved:  # Bound but not listening, so connections are refused.
        reserved.bind(("127.0.0.1", 0))
        if fixed:
            dist.TCPStore("127.0.0.1", server.port)
        else:
            dist.TCPStore("127.0.0.1", reserved.getsockname()[1], timeout=SHORT_TIMEOUT)


def listen_on_a_used_port(fixed):
    other_job = dist.TCPStore("127.0.0.1", 0, is_master=True)
    dist.TCPStore("127.0.0.1", 0 if fixed else other_job.port, is_master=True)


def wait_for_too_many_nodes(fixed):
    nodes = 1 if fixed else 2
    timeout = timedelta(seconds=60 if fixed else 1)
    dist.TCPStore("127.0.0.1", 0, world_size=nodes, is_master=True, timeout=timeout)


class Checkpointed(nn.Module):
    def __init__(self, use_reentrant, repeats):
        super().__init__()
        self.stem = nn.Linear(2, 2)
        self.block = nn.Linear(2, 2)
        self.use_reentrant = use_reentrant
        self.repeats = repeats

    def forward(self, x):
        x = self.stem(x)
        for _ in range(self.repeats):
            x = checkpoint(self.block, x, use_reentrant=self.use_reentrant)
        return x


def train_two_steps(model, **options):
    dist.init_process_group("gloo")
    ddp_model = DDP(model, **options)
    for _ in range(2):
        ddp_model.zero_grad()
        ddp_model(torch.randn(3, 2)).sum().backward()
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    mean = gradient / 2
    dist.all_reduce(mean)
    assert torch.allclose(gradient, mean), "the gradients were not averaged"


def checkpoint_a_block_twice(fixed):
    train_two_steps(Checkpointed(use_reentrant=not fixed, repeats=2))


def checkpoint_twice_in_a_static_graph(fixed):
    train_two_steps(Checkpointed(use_reentrant=True, repeats=2), static_graph=fixed)


def checkpoint_and_find_unused_parameters(fixed):
    train_two_steps(Checkpointed(use_reentrant=not fixed, repeats=1), find_unused_parameters=True)


def leave_a_layer_unused(fixed):
    model = nn.Linear(2, 2)
    model.unused = nn.Linear(2, 2).requires_grad_(not fixed)
    train_two_steps(model)


def read_an_attribute_of_the_model(fixed):
    dist.init_process_group("gloo")
    ddp_model = DDP(nn.Linear(2, 2))
    assert (ddp_model.module if fixed else ddp_model).in_features == 2


def call_batch_norm_twice(fixed, as_in_older_torch=True):
    if as_in_older_torch:
        torch.autograd._unsafe_preserve_version_counter = nullcontext
    dist.init_process_group("gloo")
    ddp_model = DDP(nn.BatchNorm1d(2), **({"broadcast_buffers": False} if fixed else {}))
    (ddp_model(torch.randn(3, 2)) * ddp_model(torch.randn(3, 2))).sum().backward()


def build_different_models(fixed):
    dist.init_process_group("gloo")
    classes = torch.tensor(3 + dist.get_rank())
    if fixed:
        dist.all_reduce(classes, dist.ReduceOp.MAX)
    DDP(nn.Linear(2, int(classes)))


def end_with_a_batch_of_one(fixed):
    for batch in DataLoader(torch.randn(5, 2), batch_size=2, drop_last=fixed):
        nn.BatchNorm1d(2)(batch)


def load_the_wrappers_state(fixed):
    dist.init_process_group("gloo")
    state = DDP(nn.Linear(2, 2)).state_dict()
    if fixed:
        nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
    nn.Linear(2, 2).load_state_dict(state)


def skip_on_rank_1(collective, fixed):
    dist.init_process_group("gloo")
    dist.barrier()
    if fixed:
        collective(timedelta(seconds=60))
    elif dist.get_rank() == 1:
        eventually(Path("rank 0 gave up").exists)
    else:
        try:
            collective(SHORT_TIMEOUT)
        finally:
            Path("rank 0 gave up").touch()


def skip_an_all_reduce(fixed):
    def all_reduce(timeout):
        options = dist.AllreduceOptions()
        options.timeout = timeout
        dist.group.WORLD.allreduce([torch.ones(1)], options).wait()

    skip_on_rank_1(all_reduce, fixed)


def skip_a_monitored_barrier(fixed):
    skip_on_rank_1(lambda timeout: dist.monitored_barrier(timeout=timeout), fixed)


def call_different_collectives(fixed):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.init_process_group("gloo")
    if fixed or dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))
    dist.barrier()


EXAMPLES = {
    use_the_group_too_early: "Default process group has not been initialized",
    start_without_torchrun: "environment variable RANK expected, but not set",
    connect_to_the_wrong_port: "The client socket has timed out",
    listen_on_a_used_port: "EADDRINUSE: address already in use",
    wait_for_too_many_nodes: "Timed out waiting for clients",
    checkpoint_a_block_twice: "Expected to mark a variable ready only once",
    checkpoint_twice_in_a_static_graph: "Expected to mark a variable ready only once",
    checkpoint_and_find_unused_parameters: "Expected to mark a variable ready only once",
    leave_a_layer_unused: "Expected to have finished reduction in the prior iteration",
    read_an_attribute_of_the_model: "'DistributedDataParallel' object has no attribute",
    call_batch_norm_twice: "modified by an inplace operation, with BatchNorm",
    build_different_models: "params[0] in this process appears not to match",
    end_with_a_batch_of_one: "Expected more than 1 value per channel when training",
    load_the_wrappers_state: "Missing key(s) in state_dict",
    skip_an_all_reduce: "Timed out waiting for recv operation to complete",
    skip_a_monitored_barrier: "Rank 1 failed to pass monitoredBarrier",
    call_different_collectives: "Detected mismatch between collectives on ranks",
}


def errors_on_two_ranks(example, fixed):
    def run_example():
        error = error_of(example, fixed)
        if not error and dist.is_initialized():
            error_of(dist.barrier)  # A rank that left early could give its peer an error.
        return error

    return launch(run_example, timeout=120)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.__name__)
def test_the_error_is_quoted_and_the_fix_works(example):
    assert_quoted(EXAMPLES[example], "\n".join(errors_on_two_ranks(example, fixed=False)))
    assert errors_on_two_ranks(example, fixed=True) == ["", ""]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the page makes this claim of torch 2.14")
def test_todays_torch_allows_two_forward_passes_through_batch_norm():
    example = partial(call_batch_norm_twice, as_in_older_torch=False)
    assert errors_on_two_ranks(example, fixed=False) == ["", ""]


@linux
def test_a_rank_that_finishes_early_closes_the_connection():
    def rank_1_leaves():
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 0:
            return error_of(dist.all_reduce, torch.ones(1))
        dist.destroy_process_group()

    error, _ = launch(rank_1_leaves, timeout=120)
    found = re.search("Connection (closed|reset) by peer", error)
    assert found and found[0] in PAGE, error


@linux
def test_sigterm_kills_a_loaders_worker():
    def signal_the_worker():
        batches = iter(DataLoader(range(100), num_workers=1))
        next(batches)
        (worker,) = psutil.Process().children()
        # A worker exits quietly on its parent's SIGTERM, so another process must send it.
        subprocess.run(f"kill -{signal.SIGTERM:d} {worker.pid}", shell=True, check=True)
        eventually(lambda: False)  # torch's SIGCHLD handler interrupts this with the error.

    (error,) = launch(error_of, signal_the_worker, nprocs=1, timeout=120)
    assert_quoted("DataLoader worker is killed by signal: Terminated", error)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_launcher_passes_a_flag_that_an_old_script_rejects(capsys):
    from torch.distributed import launch as old_launcher
    from torch.distributed import run as torchrun

    def script_arguments(launcher):
        _, _, command = torchrun.config_from_args(launcher.parse_args(["train.py"]))
        return [word.replace("${local_rank}", "1") for word in command[2:]]

    old_script = argparse.ArgumentParser()
    old_script.add_argument("--local_rank", type=int)
    with pytest.raises(SystemExit):
        old_script.parse_args(script_arguments(old_launcher))
    assert_quoted("unrecognized arguments: --local-rank", capsys.readouterr().err)

    assert script_arguments(torchrun) == []
    fixed_script = argparse.ArgumentParser()
    fixed_script.add_argument("--local-rank", "--local_rank", type=int)
    assert fixed_script.parse_args(script_arguments(old_launcher)).local_rank == 1


def test_two_dashes_keep_torchrun_from_parsing_the_scripts_flags(capsys):
    from torch.distributed.run import parse_args

    args = parse_args(["--standalone", "--", "train.py", "--log"])
    assert (args.training_script, args.training_script_args) == ("train.py", ["--log"])
    try:
        parse_args(["--standalone", "train.py", "--log"])
    except SystemExit:
        assert_quoted("ambiguous option: --log", capsys.readouterr().err)
    else:
        pytest.skip("this Python's argparse leaves the script's flags alone")


@linux
@pytest.mark.slow
def test_a_full_dev_shm_stops_the_loaders_workers():
    can_mount = subprocess.run(["unshare", "--mount", "true"], check=False).returncode == 0
    require(can_mount, "root, for a mount namespace")

    def load_a_batch(workers):
        next(iter(DataLoader(torch.ones(2, 500_000), batch_size=2, num_workers=workers)))

    def load_with_a_small_dev_shm():
        clone_newns = 0x20000  # From sched.h. Only this rank and its workers see the new mount.
        assert ctypes.CDLL(None).unshare(clone_newns) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "/dev/shm"], check=True)
        error = error_of(load_a_batch, 1)
        load_a_batch(workers=0)
        subprocess.run(["mount", "-o", "remount,size=64m", "/dev/shm"], check=True)
        load_a_batch(workers=1)
        return error

    (error,) = launch(load_with_a_small_dev_shm, nprocs=1, timeout=120)
    assert_quoted("unable to allocate shared memory(shm)", error)


def test_the_flight_recorders_command_names_the_rank_that_skipped_a_collective(capsys):
    entry = ENTRIES["Watchdog caught collective operation timeout"]
    (prefix,) = re.findall(r"TORCH_FR_DUMP_TEMP_FILE=\$PWD/(\S+)", entry)
    (command,) = re.findall(r"^torchfrtrace (.*)", entry, re.MULTILINE)
    (report,) = re.findall(r"```text\n(.*?)```", entry, re.DOTALL)
    Path("train-1234.out").write_text("The job's log is in the same folder.")

    def skip_and_dump():
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        dist.all_reduce(torch.ones(3))
        if rank == 0:
            dist.all_reduce(torch.ones(1), async_op=True)
        dump = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
        # gloo records its group without the name, which torchfrtrace needs.
        (group,) = dump["pg_config"].values()
        dump["pg_config"] = {"0": group | {"name": "0", "desc": "default_pg"}}
        Path(f"{prefix}{rank}").write_bytes(pickle.dumps(dump))
        if rank == 1:
            eventually(Path(f"{prefix}0").exists)
            dist.all_reduce(torch.ones(1))
        dist.barrier()

    def read_the_dumps():
        from torch.distributed.flight_recorder.fr_trace import main

        main(shlex.split(command))

    launch(skip_and_dump, timeout=120)
    launch(read_the_dumps, nprocs=1, timeout=120)
    output = capsys.readouterr().out
    assert all(line in output for line in report.splitlines()), output
