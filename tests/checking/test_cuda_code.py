"""Code written for CUDA runs under the checker, and rewritten loops keep their usual meaning."""

import textwrap
from pathlib import Path

import pytest

from ddp_tutorial import check_script
from support.checking import edited

SNIPPETS = {
    "devices": """
        x = torch.ones(2, device="cuda").to(gpu).to(f"cuda:{gpu}", torch.half).cuda(gpu, True)
        x = x.to(device=torch.device(gpu), non_blocking=True).pin_memory().to(x.get_device())
        x = torch.zeros_like(x, device=gpu) + torch.empty(2, pin_memory=True).zero_()
        x = x.type(torch.cuda.FloatTensor).type("torch.cuda.LongTensor")
        assert (x + torch.cuda.LongTensor([1])).tolist() == [1, 1]
        assert x.is_cuda and x.device.type == "cuda"
        with torch.device("cuda"), torch.cuda.device(gpu):
            nn.Linear(2, 2).to(device=gpu)(torch.ones(2))
        generator = torch.Generator(device="cuda").manual_seed(1)
        assert isinstance(generator, torch.Generator)
        torch.randn(2, device="cuda", generator=generator)
        torch.set_default_device("cuda")
    """,
    "queries": """
        assert torch.cuda.is_available() and torch.cuda.device_count() == 2
        assert torch.cuda.current_device() == torch.accelerator.current_device_index() == gpu
        kind = torch.accelerator.current_accelerator()
        assert dist.get_default_backend_for_device(kind) == "nccl"
        assert torch.cuda.get_device_properties(gpu).total_memory >= torch.cuda.mem_get_info()[0]
        print(torch.cuda.get_device_name(), torch.cuda.max_memory_allocated(gpu))
        torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    """,
    "streams": """
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        side = torch.cuda.Stream()
        with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"):
            x = torch.ones(2).cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        x.record_stream(torch.cuda.current_stream())
        end.record()
        torch.cuda.synchronize()
        assert start.elapsed_time(end) >= 0
    """,
    "threads_and_checkpointing": """
        from concurrent.futures import ThreadPoolExecutor
        from torch.utils.checkpoint import checkpoint

        assert ThreadPoolExecutor().submit(lambda: torch.ones(1).cuda()).result() == 1
        for reentrant in (True, False):
            x = torch.ones(2, requires_grad=True)
            square = lambda x: (x * x + torch.ones(2, device="cuda")).sum()
            checkpoint(square, x, use_reentrant=reentrant).backward()
    """,
    "compilers": """
        for compiled in (torch.compile(model, mode="max-autotune"), torch.jit.script(model)):
            compiled(torch.ones(1, 8))
        torch.export.export(model, (torch.ones(2, 8),))
        torch.vmap(model, randomness="different")(torch.ones(3, 2, 8))
        assert torch.compile(fullgraph=True)(lambda x: x.cuda() + 1)(torch.ones(1)) == 2
    """,
    "groups": """
        group = dist.new_group(backend="nccl")
        dist.barrier(group, device_ids=[gpu])
        names = [None] * size
        dist.all_gather_object(names, rank)
        assert names == list(range(size))
    """,
    "python_loops": """
        class Table:
            rows = []
            for number in range(3):
                rows.append(number)

        left = 300
        while (left := left - 1) > 0:
            if left % 2:
                continue
        for number in range(300):
            pass
        else:
            number += 1
        assert (Table.rows, left, number) == ([0, 1, 2], 0, 300)
        try:
            for nothing in None:
                break
        except TypeError:
            left = "raised"
        assert left == "raised"
    """,
}


# The snippets share one run, and a failure's traceback shows which of them broke. "devices" is
# last because it changes the default device.
QUICK = ["queries", "streams", "threads_and_checkpointing", "groups", "python_loops", "devices"]


@pytest.mark.parametrize(
    "snippets",
    [
        pytest.param(QUICK, id="eager"),
        pytest.param(["compilers"], id="compiled", marks=pytest.mark.slow),
    ],
)
def test_the_snippets_run(snippets):
    wrap = "ddp_model = DistributedDataParallel(model, device_ids=[gpu])"
    code = "\n".join([wrap, *(textwrap.dedent(SNIPPETS[name]) for name in snippets)])
    Path("train.py").write_text(edited("classic", {wrap: code}))
    report = check_script("train.py", nodes=1)
    assert report.exit_code == 0 and "wrong-gpu" in report["passed"], str(report)
